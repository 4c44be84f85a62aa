#include "tensors/staging.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include <map>

#include "tensors/storage_guard.h"

namespace ucc_safe {
namespace {

// Asking for a mutable pointer would clone a copy-on-write input.
Bytes memory_of(const at::Tensor& tensor, bool writes) {
  void* data = writes ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return {static_cast<std::byte*>(data), tensor.nbytes()};
}

Op without_memory(const TensorOp& tensor_op) {
  return {.signature = tensor_op.signature,
          .in = {},
          .out = {},
          .element_size = c10::elementSize(tensor_op.dtype),
          .root = tensor_op.root,
          .reduction = tensor_op.reduction,
          .factor = tensor_op.factor,
          .in_shapes = tensor_op.in.shapes,
          .out_shapes = tensor_op.out.shapes,
          .shared = tensor_op.shared};
}

// Changes if an output moves, or is being moved.
std::uint64_t address_digest(const TensorOp& tensor_op) {
  std::uint64_t digest = 0;
  for (const at::Tensor& tensor : tensor_op.out.tensors) {
    if (tensor_op.writes_out && tensor.has_storage()) {
      digest = mix(digest, is_being_moved(tensor.storage())
                               ? random_word()
                               : reinterpret_cast<std::uintptr_t>(tensor.storage().data()));
    }
  }
  return digest;
}

}  // namespace

std::size_t extent_bytes(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

ConstBytes extent_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || !tensor.has_storage()) {
    return {};
  }
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), extent_bytes(tensor)};
}

Op sizes_only(const TensorOp& tensor_op) {
  static std::byte placeholder;
  Op op = without_memory(tensor_op);
  if (is_pairwise(tensor_op.signature.kind)) {
    for (std::size_t rank = 0; rank < tensor_op.in.counts.size(); ++rank) {
      op.in.emplace_back(&placeholder, tensor_op.in.counts[rank] * op.element_size);
      op.out.emplace_back(&placeholder, tensor_op.out.counts[rank] * op.element_size);
    }
  }
  return op;
}

bool ops_overlap(const TensorOps& ops) {
  std::map<const std::byte*, const std::byte*> starts_by_end;  // of what is written; disjoint
  for (const TensorOp& tensor_op : ops) {
    for (const TensorArgs* args : {&tensor_op.in, &tensor_op.out}) {
      for (const at::Tensor& tensor : args->tensors) {
        const ConstBytes extent = extent_of(tensor);
        if (extent.empty()) {
          continue;
        }
        const std::byte* const end = extent.data() + extent.size();
        const auto next = starts_by_end.upper_bound(extent.data());
        if (next != starts_by_end.end() && std::less()(next->second, end)) {
          return true;
        }
        if (args == &tensor_op.out) {
          starts_by_end.emplace(end, extent.data());
        }
      }
    }
  }
  return false;
}

Staging::Staging(const TensorOp& tensor_op, int rank, bool snapshot)
    : tensor_op_(&tensor_op), snapshot_(snapshot), op_(without_memory(tensor_op)) {
  add_parts(tensor_op.in, true, false, op_.in);
  add_parts(tensor_op.out, tensor_op.reads_out, tensor_op.writes_out, op_.out);
  addresses_ = address_digest(tensor_op);
  if (!op_.in.empty()) {
    protect_inputs(rank);
  }
}

template <typename View>
void Staging::add_parts(const TensorArgs& args, bool reads, bool writes, std::vector<View>& parts) {
  for (const at::Tensor& tensor : args.tensors) {
    if (is_plain(tensor) && !(snapshot_ && reads)) {
      parts.emplace_back(memory_of(tensor, writes));
      continue;
    }
    const BelowAutograd guard;
    const at::Tensor& copy = copies_.emplace_back(at::empty(tensor.sizes(), tensor.options()));
    if (reads) {
      copy.copy_(tensor);
    }
    if (writes) {
      outputs_.emplace_back(&tensor, copy);
    }
    parts.emplace_back(memory_of(copy, true));
  }
  if (parts.size() < args.counts.size()) {
    View rest = parts.empty() ? View() : parts[0];
    parts.clear();
    for (const std::int64_t count : args.counts) {
      parts.push_back(rest.first(count * op_.element_size));
      rest = rest.subspan(parts.back().size());
    }
  }
}

void Staging::protect_inputs(int rank) {
  c10::SmallVector<ConstBytes, 8> outputs;
  std::ranges::copy_if(op_.out, std::back_inserter(outputs),
                       [](Bytes part) { return !part.empty(); });
  std::ranges::sort(outputs, {}, &ConstBytes::data);
  const ConstBytes& own_input = op_.in[op_.in.size() == 1 ? 0 : rank];
  const ConstBytes own_output = op_.out[op_.out.size() == 1 ? 0 : rank];
  for (ConstBytes& input : op_.in) {
    const auto end_of = [](ConstBytes part) { return part.data() + part.size(); };
    const auto* const next = std::ranges::upper_bound(outputs, input.data(), {}, end_of);
    const bool overlaps =
        !input.empty() && next != outputs.end() && std::less()(next->data(), end_of(input));
    if (overlaps && !(&input == &own_input && input.data() == own_output.data())) {
      const BelowAutograd guard;
      const Bytes copy =
          memory_of(copies_.emplace_back(at::empty({std::ssize(input)}, at::kByte)), true);
      copy_bytes(copy.data(), input);
      input = copy;
    }
  }
}

void Staging::copy_back() const {
  for (const auto& [tensor, copy] : outputs_) {
    const BelowAutograd guard;
    tensor->copy_(copy);
  }
  if (address_digest(*tensor_op_) != addresses_) {
    throw std::runtime_error(cat("the output of its ", call_name(op_.signature.kind),
                                 " was moved to other memory during the call, as share_memory_() "
                                 "and a multiprocessing queue do; wait() for the call first"));
  }
}

}  // namespace ucc_safe
