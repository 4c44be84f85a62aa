// A step on device tensors, in the form that a device's engines take.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "backend/plan.h"

namespace ucc_safe {

// All tensors are flat and contiguous, and hold bytes unless they are reduced. Parts are equal,
// except in an all-to-all, and no input overlaps an output, except at this rank's own place. Where
// that takes copies, they are enqueued on the current stream.
class FlatCall {
 public:
  // Whether the engines have this call, dtype and operator. That follows from agreed facts alone.
  static bool can_express(const Step& step);

  FlatCall(const Step& step, int rank);
  // After the engine.
  void copy_back() const;

  const CallKind kind;
  const int root;           // of a message, the peer
  const c10d::ReduceOp op;  // SUM, AVG, PRODUCT, MIN or MAX
  // One tensor, or one for each rank in an all-to-all, a gather or a scatter. A call that works in
  // place has no `in`.
  Tensors in;
  Tensors out;

 private:
  void flatten_reduce(const Step& step);
  void flatten_reduce_scatter(const Step& step, int rank);
  void flatten_all_gather(const Step& step, int rank);
  void flatten_all_to_all(const Step& step);

  at::Tensor flat(const at::Tensor& tensor, bool reads, bool writes);
  Tensors parts(const Side& side, bool is_output, const at::TensorOptions& options);
  at::Tensor joined(const Side& side, bool is_output);
  at::Tensor padded(const at::Tensor& tensor, std::int64_t length, bool is_output);
  at::Tensor link(const at::Tensor& tensor, at::Tensor room, bool is_output);

  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;  // and the copy of each
};

}  // namespace ucc_safe
