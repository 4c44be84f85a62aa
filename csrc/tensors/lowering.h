// Validates the arguments of torch's calls and turns them into TensorOps. Has no side effects.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tensors/validation.h"

namespace ucc_safe {

// An argument that is divided among the ranks: a list with a tensor for each, or one tensor.
struct SplitArg {
  static SplitArg list(c10::ArrayRef<at::Tensor> tensors) { return {tensors, nullptr, true}; }
  static SplitArg evenly(const at::Tensor& tensor) { return {tensor, nullptr, false}; }
  static SplitArg by_rows(const at::Tensor& tensor, const std::vector<std::int64_t>& splits) {
    return {tensor, &splits, false};
  }

  // Not divided: it is all for one rank, or the same for each.
  static SplitArg whole(const at::Tensor& tensor) { return {tensor, nullptr, true}; }

  c10::ArrayRef<at::Tensor> tensors;
  const std::vector<std::int64_t>* splits = nullptr;
  bool is_list = false;
};

// Each method raises ValueError on a bad argument. All ranks here are group ranks, including the
// one in the signature, which Backend replaces with the global rank.
class Lowering {
 public:
  Lowering(int rank, int size) : rank_(rank), size_(size) {}

  TensorOp all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  TensorOp reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::int64_t root) const;
  TensorOp reduce_scatter(const at::Tensor& output, SplitArg input, const c10d::ReduceOp& op) const;
  TensorOp broadcast(const at::Tensor& tensor, std::int64_t root) const;
  TensorOp all_gather(SplitArg output, const at::Tensor& input) const;
  TensorOp gather(SplitArg output, const at::Tensor& input, std::int64_t root) const;
  TensorOp scatter(const at::Tensor& output, SplitArg input, std::int64_t root) const;
  TensorOp all_to_all(SplitArg output, SplitArg input) const;
  TensorOp send(const at::Tensor& tensor, int peer) const;
  TensorOp recv(const at::Tensor& tensor, std::optional<int> peer) const;

 private:
  TensorOp sparse_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  TensorArgs split_by_rank(SplitArg split_arg, Argument argument, const at::Tensor& model) const;
  TensorArgs only_for(std::int64_t rank, const at::Tensor& tensor) const;
  void set_parts(TensorOp& tensor_op, const TensorArgs& args) const;
  void set_shapes(TensorOp& tensor_op, SplitArg output, SplitArg input) const;
  void set_root(TensorOp& tensor_op, std::int64_t root, const char* name) const;
  void set_reduction(TensorOp& tensor_op, const c10d::ReduceOp& op) const;

  int rank_;
  int size_;
};

}  // namespace ucc_safe
