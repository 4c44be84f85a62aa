// A TensorOp on device tensors, in the form that NCCL, XCCL and UCC accept.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tensors/tensor_op.h"

namespace ucc_safe {

// All tensors are 1-D and contiguous, and are viewed as bytes unless they are reduced. Parts are
// equal in size, except in an all-to-all. No input overlaps an output, except at this rank's own
// part. Any copies that this needs are enqueued on the current stream.
class FlatCall {
 public:
  // Whether the engines support this call, dtype and operator. All ranks get the same answer.
  static bool can_express(const TensorOp& tensor_op);

  struct Options {
    bool copies = false;         // copy all tensors, even those usable in place
    bool premultiplies = false;  // the engine has PREMUL_SUM for float32 and float64
  };

  FlatCall(const TensorOp& tensor_op, int rank, Options options);
  // For a send or recv of a tensor that is already flat.
  FlatCall(CallKind kind, const at::Tensor& bytes, int peer) : kind(kind), root(peer), out{bytes} {}
  // Call after the engine's work is enqueued.
  void copy_back() const;

  CallKind kind;
  int root;           // for a send or recv, the peer
  c10d::ReduceOp op;  // SUM, AVG, PRODUCT, MIN, MAX or PREMUL_SUM
  // One tensor, or one for each rank in an all-to-all, a gather or a scatter. A call that works in
  // place has no `in`.
  Tensors in;
  Tensors out;

 private:
  struct Access {
    bool reads;
    bool writes;
  };
  static constexpr Access kInput{true, false};
  static constexpr Access kOutput{false, true};

  void flatten_reduce_scatter(const TensorOp& tensor_op, int rank, double factor);
  void flatten_all_gather(const TensorOp& tensor_op, int rank);
  void flatten_all_to_all(const TensorOp& tensor_op);

  at::Tensor flat(const at::Tensor& tensor, Access access, std::int64_t padded_length = 0);
  Tensors parts(const TensorArgs& args, Access access, const at::TensorOptions& options);
  at::Tensor joined(const TensorArgs& args, Access access);
  void stage(const at::Tensor& tensor, Access access, const at::Tensor& copy);

  bool copies_ = false;
  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;  // each output and its copy
};

// Flattens the ops of one call. Each reads its inputs as they were before the call, even if they
// overlap.
std::vector<FlatCall> flatten(const TensorOps& ops, int rank, bool premultiplies);

}  // namespace ucc_safe
