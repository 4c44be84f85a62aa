#include "tensors/validation.h"

#include <ranges>

#include <ATen/ATen.h>

#include "common/call_log.h"
#include "tensors/mapped_memory.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

bool fits_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) {
    return true;
  }
  const std::size_t bytes = tensor.is_contiguous() ? tensor.nbytes() : extent_bytes(tensor);
  return tensor.has_storage() &&
         tensor.storage_offset() * tensor.itemsize() + bytes <= tensor.storage().nbytes();
}

using Sizes = c10::SmallVector<std::int64_t, 6>;

Sizes squeezed(at::IntArrayRef sizes) {
  Sizes kept(sizes.begin(), sizes.end());
  kept.erase(std::ranges::remove(kept, 1).begin(), kept.end());
  return kept;
}

// The strides of a contiguous tensor that lie strictly between 1 and `count`, ascending.
Sizes inner_strides(at::IntArrayRef sizes, std::int64_t count) {
  Sizes strides;
  std::int64_t stride = 1;
  for (const std::int64_t size : std::views::reverse(sizes)) {
    stride *= size;
    if (size > 1 && stride > 1 && stride < count) {
      strides.push_back(stride);
    }
  }
  return strides;
}

// Whether `whole` is what torch.cat() gives along a later dimension than the first.
bool is_joined_later(at::IntArrayRef whole, at::IntArrayRef part) {
  const auto [in_whole, in_part] = std::ranges::mismatch(whole, part);
  return whole.size() == part.size() && in_part != part.end() &&
         c10::multiply_integers(part.begin(), in_part) > 1 &&
         std::equal(in_part + 1, part.end(), in_whole + 1);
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

void refuse(const std::string& reason) {
  CallLog::instance().record_refusal(reason);
  TORCH_CHECK_VALUE(false, reason);
}

std::ostream& operator<<(std::ostream& out, Argument argument) {
  return out << call_name(argument.call) << ": " << argument.name;
}

DtypeName dtype_name(at::ScalarType dtype) { return DtypeName(c10::getDtypeNames(dtype).first); }

void check_dense(const at::Tensor& tensor, Argument argument) {
  UCC_SAFE_CHECK_ARGUMENT(tensor.defined(), argument, " is undefined");
  UCC_SAFE_CHECK_ARGUMENT(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), argument,
      " must be a dense tensor; only all_reduce takes sparse ones, in COO layout");
  const at::ScalarType dtype = tensor.scalar_type();
  const bool is_sub_byte =
      (dtype >= at::kUInt1 && dtype <= at::kUInt7) || (dtype >= at::kInt1 && dtype <= at::kInt7);
  UCC_SAFE_CHECK_ARGUMENT(!is_sub_byte || tensor.is_contiguous(), argument,
                          " must be contiguous, since torch cannot copy its dtype");
  UCC_SAFE_CHECK_ARGUMENT(fits_storage(tensor), argument,
                          " reaches past the end of its storage, which has been freed or shrunk");
}

void check_sparse(const at::Tensor& tensor, Argument argument) {
  const BelowAutograd guard;
  check_dense(sparse_parts(tensor).indices(), argument);
  check_dense(sparse_parts(tensor).values(), argument);
}

void check_alike(const at::Tensor& tensor, Argument argument, const at::Tensor& model) {
  check_dense(tensor, argument);
  UCC_SAFE_CHECK_ARGUMENT(tensor.scalar_type() == model.scalar_type(), argument, " has dtype ",
                          dtype_name(tensor.scalar_type()).view(),
                          ", but the call's other tensors have ",
                          dtype_name(model.scalar_type()).view());
  UCC_SAFE_CHECK_ARGUMENT(tensor.device() == model.device(), argument, " is on ", tensor.device(),
                          ", but the call's other tensors are on ", model.device());
}

void check_count(const at::Tensor& tensor, Argument argument, std::int64_t count) {
  UCC_SAFE_CHECK_ARGUMENT(tensor.numel() == count, argument, " has ", tensor.numel(),
                          " elements, but must have ", count);
}

void check_length(std::size_t length, Argument argument, std::size_t expected, const char* each) {
  UCC_SAFE_CHECK_ARGUMENT(length == expected, argument, " has length ", length,
                          ", but must have length ", expected, ": one entry for each ", each);
}

void check_rank(std::int64_t rank, Argument argument, int size) {
  UCC_SAFE_CHECK_ARGUMENT(rank >= 0 && rank < size, argument, " is ", rank,
                          ", which is out of range for a group of ", size);
}

Fit fit_of(at::IntArrayRef a, at::IntArrayRef b, std::int64_t count) {
  const Sizes of_a = inner_strides(a, count);
  const Sizes of_b = inner_strides(b, count);
  return of_a == of_b                                                             ? Fit::Equal
         : std::ranges::includes(of_a, of_b) || std::ranges::includes(of_b, of_a) ? Fit::Merged
                                                                                  : Fit::Scrambled;
}

void check_joined(const at::Tensor& whole, Argument argument, const at::Tensor& part, int size) {
  check_count(whole, argument, part.numel() * size);
  if (whole.dim() < 2 || part.dim() < 2 || part.numel() == 0) {
    return;
  }
  Sizes stacked{size};
  stacked.append(part.sizes().begin(), part.sizes().end());
  const Sizes kept = squeezed(whole.sizes());
  const bool is_scrambled = fit_of(whole.sizes(), part.sizes(), part.numel()) == Fit::Scrambled ||
                            is_joined_later(whole.sizes(), part.sizes()) ||
                            is_joined_later(kept, squeezed(part.sizes()));
  UCC_SAFE_CHECK_ARGUMENT(!is_scrambled || kept == squeezed(stacked), argument, " has shape ",
                          whole.sizes(), ", but must hold ", size, " tensors of shape ",
                          part.sizes(), " joined along the first dimension");
}

void check_writable(c10::ArrayRef<at::Tensor> tensors, Argument argument) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> extents;
  for (const at::Tensor& tensor : tensors) {
    UCC_SAFE_CHECK_ARGUMENT(
        !overlaps_itself(tensor), argument,
        " overlaps itself: several of its elements share memory, as after expand()");
    UCC_SAFE_CHECK_ARGUMENT(!is_read_only(tensor), argument, " is in read-only memory");
    if (tensors.size() > 1 && tensor.numel() > 0) {
      // Of a view with gaps, only the first element is sure to be covered.
      extents.emplace_back(
          reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()),
          tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : tensor.itemsize());
    }
  }
  std::ranges::sort(extents);
  const auto collide = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  UCC_SAFE_CHECK_ARGUMENT(std::ranges::adjacent_find(extents, collide) == extents.end(), argument,
                          " holds tensors that overlap each other, as in [tensor] * n");
}

std::vector<std::int64_t> split_counts(const at::Tensor& tensor,
                                       const std::vector<std::int64_t>& splits, Argument argument,
                                       int size) {
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  const std::int64_t row_size = rows == 0 ? 0 : tensor.numel() / rows;
  if (splits.empty()) {
    UCC_SAFE_CHECK_ARGUMENT(rows % size == 0, argument, " is not given, and ", rows,
                            " rows do not divide equally among ", size, " ranks");
    return std::vector<std::int64_t>(size, rows / size * row_size);
  }
  check_length(splits.size(), argument, size, "rank");
  std::vector<std::int64_t> counts;
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    UCC_SAFE_CHECK_ARGUMENT(split >= 0, argument, " ", at::IntArrayRef(splits),
                            " holds a negative size");
    left = split > left ? -1 : left - split;
    counts.push_back(left < 0 ? 0 : split * row_size);
  }
  UCC_SAFE_CHECK_ARGUMENT(left == 0, argument, " ", at::IntArrayRef(splits),
                          " must add up to the tensor's ", rows, " rows");
  return counts;
}

}  // namespace ucc_safe
