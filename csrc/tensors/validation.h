// Checks on arguments. Each raises ValueError and names the argument.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include "tensors/tensor_op.h"

#define UCC_SAFE_CHECK_ARGUMENT(condition, ...) \
  (C10_LIKELY(condition) ? void() : ::ucc_safe::refuse(::c10::str(__VA_ARGS__)))

namespace ucc_safe {

// Raises ValueError, and keeps the reason for the ranks that now wait for this call in vain.
[[noreturn]] void refuse(const std::string& reason);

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
  UCC_SAFE_CHECK_ARGUMENT(items.size() == 1, argument, " must hold one entry, not ", items.size());
  return items[0];
}

inline at::SparseTensorImpl& sparse_parts(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

void check_dense(const at::Tensor& tensor, Argument argument);
void check_sparse(const at::Tensor& tensor, Argument argument);
void check_alike(const at::Tensor& tensor, Argument argument, const at::Tensor& model);
void check_count(const at::Tensor& tensor, Argument argument, std::int64_t count);
void check_length(std::size_t length, Argument argument, std::size_t expected, const char* each);
void check_rank(std::int64_t rank, Argument argument, int size);
// Whether two shapes can hold the same `count` elements without scrambling them: one only merges
// neighbouring dimensions of the other. Dimensions that span more than `count` are not looked at.
enum class Fit : std::uint8_t { Equal, Merged, Scrambled };
Fit fit_of(at::IntArrayRef a, at::IntArrayRef b, std::int64_t count);
// `whole` must be `size` tensors like `part`, joined along the first dimension.
void check_joined(const at::Tensor& whole, Argument argument, const at::Tensor& part, int size);
// These tensors must not be read-only, and no two of their elements may share memory.
void check_writable(c10::ArrayRef<at::Tensor> tensors, Argument argument);

// The elements for each rank when `tensor` is cut along its first dimension; evenly, if there are
// no `splits`.
std::vector<std::int64_t> split_counts(const at::Tensor& tensor,
                                       const std::vector<std::int64_t>& splits, Argument argument,
                                       int size);

}  // namespace ucc_safe
