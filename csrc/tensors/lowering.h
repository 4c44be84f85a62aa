// From the shapes of torch's calls to steps. Nothing here sends or changes anything.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "bootstrap/store_client.h"
#include "tensors/validation.h"

namespace ucc_safe {

// An argument that is divided among the ranks: a list with a tensor for each, or one tensor.
struct Divided {
  static Divided list(const Tensors& tensors) { return {tensors, nullptr, true}; }
  static Divided evenly(const at::Tensor& tensor) { return {tensor, nullptr, false}; }
  static Divided by_rows(const at::Tensor& tensor, const std::vector<std::int64_t>& splits) {
    return {tensor, &splits, false};
  }

  c10::ArrayRef<at::Tensor> tensors;
  const std::vector<std::int64_t>* splits = nullptr;
  bool is_list = false;
};

// Each method raises ValueError on a bad argument.
class Lowering {
 public:
  explicit Lowering(const Party& party) : party_(party) {}

  Step all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  Step reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::int64_t root) const;
  Step reduce_scatter(const at::Tensor& output, Divided input, const c10d::ReduceOp& op) const;
  Step broadcast(const at::Tensor& tensor, std::int64_t root) const;
  Step all_gather(Divided output, const at::Tensor& input) const;
  Step gather(Divided output, const at::Tensor& input, std::int64_t root) const;
  Step scatter(const at::Tensor& output, Divided input, std::int64_t root) const;
  Step all_to_all(Divided output, Divided input) const;
  Step send(const at::Tensor& tensor, int peer) const;
  Step recv(const at::Tensor& tensor, std::optional<int> peer) const;

 private:
  Step sparse_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  Step in_place(CallKind kind, const at::Tensor& tensor, bool reads, bool writes) const;
  Side divide(Divided divided, Argument argument, const at::Tensor& model) const;
  Side only_for(std::int64_t rank, const at::Tensor& tensor) const;
  void set_parts(Step& step, const Side& side) const;
  void set_root(Step& step, std::int64_t root, const char* name) const;
  void set_reduction(Step& step, const c10d::ReduceOp& op) const;

  const Party& party_;
};

}  // namespace ucc_safe
