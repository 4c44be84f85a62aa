// A step on device tensors, in the form that a device's engines take.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tensors/tensor_op.h"

namespace ucc_safe {

// All tensors are flat and contiguous, and hold bytes unless they are reduced. Parts are equal,
// except in an all-to-all, and no input overlaps an output, except at this rank's own place. Where
// that takes copies, they are enqueued on the current stream.
class FlatCall {
 public:
  // Whether the engines have this call, dtype and operator. That follows from agreed facts alone.
  static bool can_express(const TensorOp& tensor_op);

  struct Options {
    bool copies = false;         // of all tensors, even of those that could be used where they lie
    bool premultiplies = false;  // the engine has PREMUL_SUM for float32 and float64
  };

  FlatCall(const TensorOp& tensor_op, int rank, Options options);
  // A message, which is contiguous.
  FlatCall(CallKind kind, const at::Tensor& tensor, int peer);
  // After the engine.
  void copy_back() const;

  CallKind kind;
  int root;           // of a message, the peer
  c10d::ReduceOp op;  // SUM, AVG, PRODUCT, MIN, MAX or PREMUL_SUM
  // One tensor, or one for each rank in an all-to-all, a gather or a scatter. A call that works in
  // place has no `in`.
  Tensors in;
  Tensors out;

 private:
  void flatten_reduce(const TensorOp& tensor_op);
  void flatten_reduce_scatter(const TensorOp& tensor_op, int rank);
  void flatten_all_gather(const TensorOp& tensor_op, int rank);
  void flatten_all_to_all(const TensorOp& tensor_op);

  at::Tensor flat(const at::Tensor& tensor, bool reads, bool writes);
  Tensors parts(const TensorArgs& args, bool is_output, const at::TensorOptions& options);
  at::Tensor joined(const TensorArgs& args, bool is_output);
  at::Tensor padded(const at::Tensor& tensor, std::int64_t length, bool is_output);
  at::Tensor link(const at::Tensor& tensor, at::Tensor room, bool is_output);

  bool copies_ = false;
  double factor_ = 1;                                       // what the engine does not apply itself
  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;  // and the copy of each
};

// The steps of one call. All read their inputs as they were before it, even if they overlap.
std::vector<FlatCall> flatten(const TensorOps& ops, int rank, bool premultiplies);

}  // namespace ucc_safe
