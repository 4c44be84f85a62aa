// Checks on arguments. Each raises ValueError or TypeError and names the argument.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// A call and one of its arguments.
struct Argument {
  CallKind call;
  const char* name;
};

std::ostream& operator<<(std::ostream& out, Argument argument);

DtypeName dtype_name(at::ScalarType dtype);

// c10d passes a single tensor as a list.
template <typename Item>
const Item& only(const std::vector<Item>& items, Argument argument) {
  TORCH_CHECK_VALUE(items.size() == 1, argument, " must hold one entry, not ", items.size());
  return items[0];
}

void check_dense(const at::Tensor& tensor, Argument argument);
void check_alike(const at::Tensor& tensor, Argument argument, const at::Tensor& model);
void check_count(const at::Tensor& tensor, Argument argument, std::int64_t count);
void check_length(std::size_t length, Argument argument, std::size_t expected, const char* each);
void check_rank(std::int64_t rank, Argument argument, int size);
// No two elements of these tensors may share memory.
void check_writable(c10::ArrayRef<at::Tensor> tensors, Argument argument);

// The elements for each rank when `tensor` is cut along its first dimension; evenly, if there are
// no `splits`.
std::vector<std::int64_t> split_counts(const at::Tensor& tensor,
                                       const std::vector<std::int64_t>& splits, Argument argument,
                                       int size);

}  // namespace ucc_safe
