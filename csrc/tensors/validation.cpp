#include "tensors/validation.h"

#include <ATen/ATen.h>

namespace ucc_safe {
namespace {

bool fits_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) {
    return true;
  }
  std::int64_t end = tensor.storage_offset() + 1;
  for (std::int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
    end += tensor.stride(dimension) * (tensor.size(dimension) - 1);
  }
  return tensor.has_storage() && end * tensor.itemsize() <= tensor.storage().nbytes();
}

bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.numel() <= 1 || tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  std::vector<std::pair<std::int64_t, std::int64_t>> dimensions;  // stride and size
  for (std::int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
    if (tensor.size(dimension) > 1) {
      dimensions.emplace_back(tensor.stride(dimension), tensor.size(dimension));
    }
  }
  std::ranges::sort(dimensions);
  std::int64_t reach = 0;
  bool nested = true;
  for (const auto& [stride, size] : dimensions) {
    nested = nested && stride > reach;
    reach += stride * (size - 1);
  }
  if (nested || reach < tensor.numel() - 1) {
    return !nested;
  }
  // The strides interleave, so compare the offsets of all elements.
  at::Tensor offsets = at::zeros({1}, at::kLong);
  for (const auto& [stride, size] : dimensions) {
    offsets = (offsets.unsqueeze(1) + at::arange(size, at::kLong) * stride).flatten();
  }
  return std::get<0>(at::_unique(offsets)).numel() < tensor.numel();
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Argument argument) {
  return out << call_name(argument.call) << ": " << argument.name;
}

DtypeName dtype_name(at::ScalarType dtype) { return DtypeName(c10::getDtypeNames(dtype).first); }

void check_dense(const at::Tensor& tensor, Argument argument) {
  TORCH_CHECK_VALUE(tensor.defined(), argument, " is undefined");
  TORCH_CHECK_VALUE(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), argument,
      " must be a dense tensor; only all_reduce takes sparse ones, in COO layout");
  TORCH_CHECK_VALUE(fits_storage(tensor), argument,
                    " reaches past the end of its storage, which has been freed or shrunk");
}

void check_alike(const at::Tensor& tensor, Argument argument, const at::Tensor& model) {
  check_dense(tensor, argument);
  TORCH_CHECK_VALUE(tensor.scalar_type() == model.scalar_type(), argument, " has dtype ",
                    dtype_name(tensor.scalar_type()).view(), ", but the call's other tensors have ",
                    dtype_name(model.scalar_type()).view());
  TORCH_CHECK_VALUE(tensor.device() == model.device(), argument, " is on ", tensor.device(),
                    ", but the call's other tensors are on ", model.device());
}

void check_count(const at::Tensor& tensor, Argument argument, std::int64_t count) {
  TORCH_CHECK_VALUE(tensor.numel() == count, argument, " has ", tensor.numel(),
                    " elements, but must have ", count);
}

void check_length(std::size_t length, Argument argument, std::size_t expected, const char* each) {
  TORCH_CHECK_VALUE(length == expected, argument, " has length ", length, ", but must have length ",
                    expected, ": one entry for each ", each);
}

void check_rank(std::int64_t rank, Argument argument, int size) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size, argument, " is ", rank,
                    ", which is out of range for a group of ", size);
}

void check_writable(c10::ArrayRef<at::Tensor> tensors, Argument argument) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> extents;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(!overlaps_itself(tensor), argument,
                      " overlaps itself: several of its elements share memory, as after expand()");
    if (tensors.size() > 1 && tensor.numel() > 0) {
      // Of a view with gaps, only the first element is sure to be covered.
      extents.emplace_back(
          reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()),
          tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : tensor.itemsize());
    }
  }
  std::ranges::sort(extents);
  const auto collide = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  TORCH_CHECK_VALUE(std::ranges::adjacent_find(extents, collide) == extents.end(), argument,
                    " holds tensors that overlap each other, as in [tensor] * n");
}

std::vector<std::int64_t> split_counts(const at::Tensor& tensor,
                                       const std::vector<std::int64_t>& splits, Argument argument,
                                       int size) {
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  const std::int64_t row_size = rows == 0 ? 0 : tensor.numel() / rows;
  if (splits.empty()) {
    TORCH_CHECK_VALUE(rows % size == 0, argument, " is not given, and ", rows,
                      " rows do not divide equally among ", size, " ranks");
    return std::vector<std::int64_t>(size, rows / size * row_size);
  }
  check_length(splits.size(), argument, size, "rank");
  std::vector<std::int64_t> counts;
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    TORCH_CHECK_VALUE(split >= 0, argument, " ", at::IntArrayRef(splits), " holds a negative size");
    left = split > left ? -1 : left - split;
    counts.push_back(left < 0 ? 0 : split * row_size);
  }
  TORCH_CHECK_VALUE(left == 0, argument, " ", at::IntArrayRef(splits),
                    " must add up to the tensor's ", rows, " rows");
  return counts;
}

}  // namespace ucc_safe
