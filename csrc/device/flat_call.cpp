#include "device/flat_call.h"

#include <ATen/ATen.h>

#include "tensors/compat.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

using kernels::Scalar;

c10d::ReduceOp operator_for(const kernels::Reduction& reduction) {
  const bool is_bool = reduction.scalar == Scalar::Bool;
  switch (reduction.op) {
    case Operator::Avg: return c10d::ReduceOp::AVG;
    case Operator::Product: return is_bool ? c10d::ReduceOp::MIN : c10d::ReduceOp::PRODUCT;
    case Operator::Min:
    case Operator::And: return c10d::ReduceOp::MIN;
    case Operator::Max:
    case Operator::Or: return c10d::ReduceOp::MAX;
    default: return is_bool ? c10d::ReduceOp::MAX : c10d::ReduceOp::SUM;
  }
}

at::Tensor as_flat(const at::Tensor& plain) {
  const bool is_flat = plain.dim() == 1 && plain.stride(0) == 1;
  return is_flat ? plain : plain.as_strided({plain.numel()}, {1});
}

// These take flat tensors.

at::Tensor as_bytes(const at::Tensor& flat) {
  return flat.scalar_type() == at::kByte ? flat : flat.view(at::kByte);
}

at::Tensor as_numbers(const at::Tensor& flat) {
  const at::ScalarType dtype = flat.scalar_type();
  const at::ScalarType real = dtype == at::kBool ? at::kByte : c10::toRealValueType(dtype);
  return real == dtype ? flat : flat.view(real);
}

std::uintptr_t address_of(const at::Tensor& flat) {
  return reinterpret_cast<std::uintptr_t>(flat.const_data_ptr());
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  return address_of(a) < address_of(b) + b.nbytes() && address_of(b) < address_of(a) + a.nbytes();
}

// NCCL allows an overlap only where `part` is exactly this rank's place in `whole`.
bool collide(const at::Tensor& part, const at::Tensor& whole, int rank) {
  return overlap(part, whole) && address_of(part) != address_of(whole) + rank * part.nbytes();
}

}  // namespace

bool FlatCall::can_express(const Step& step) {
  switch (step.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce:
    case CallKind::ReduceScatter: break;
    case CallKind::Barrier:
    case CallKind::SparseAllReduce: return false;
    default: return true;
  }
  const Operator op = step.reduction.op;
  switch (step.reduction.scalar) {
    case Scalar::Bool: return op != Operator::Xor;
    case Scalar::Int8:
    case Scalar::UInt8:
    case Scalar::Int32:
    case Scalar::Int64:  // NCCL's average of integers can overflow
      return op == Operator::Sum || op == Operator::Product || op == Operator::Min ||
             op == Operator::Max;
    case Scalar::Float16:
    case Scalar::BFloat16:
    case Scalar::Float32:
    case Scalar::Float64: return true;
    default: return false;
  }
}

FlatCall::FlatCall(CallKind kind, const at::Tensor& tensor, int peer)
    : kind(kind), root(peer), out{as_bytes(as_flat(tensor))} {}

FlatCall::FlatCall(const Step& step, int rank, Options options)
    : kind(step.signature.kind),
      root(step.root),
      op(operator_for(step.reduction)),
      copies_(options.copies),
      factor_(step.factor) {
  const BelowAutograd guard;
  const Scalar scalar = step.reduction.scalar;
  if (options.premultiplies && step.reduction.op == Operator::PremulSum &&
      (scalar == Scalar::Float32 || scalar == Scalar::Float64)) {
    op.op_ = c10d::ReduceOp::PREMUL_SUM;
    op.supplement_ = c10::make_intrusive<PremulSupplement>(std::exchange(factor_, 1));
  }
  copies_ = copies_ || factor_ != 1;
  switch (kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce: flatten_reduce(step); break;
    case CallKind::ReduceScatter: flatten_reduce_scatter(step, rank); break;
    case CallKind::AllGather: flatten_all_gather(step, rank); break;
    case CallKind::Broadcast:
    case CallKind::Send:
    case CallKind::Recv:
      out = {as_bytes(flat(step.out.tensors[0], step.reads_out, step.writes_out))};
      break;
    default: flatten_all_to_all(step);
  }
}

void FlatCall::copy_back() const {
  const BelowAutograd guard;
  for (const auto& [tensor, copy] : outputs_) {
    tensor.copy_(copy);
  }
}

void FlatCall::flatten_reduce(const Step& step) {
  out = {as_numbers(flat(step.out.tensors[0], step.reads_out, step.writes_out))};
  if (factor_ != 1) {
    out[0].mul_(factor_);
  }
}

void FlatCall::flatten_reduce_scatter(const Step& step, int rank) {
  in = {as_numbers(joined(step.in, false))};
  out = {as_numbers(padded(step.out.tensors[0], std::ranges::max(step.in.counts), true))};
  if (factor_ != 1) {
    in[0].mul_(factor_);
  } else if (collide(out[0], in[0], rank)) {
    in[0] = in[0].clone();
  }
}

void FlatCall::flatten_all_gather(const Step& step, int rank) {
  out = {as_bytes(joined(step.out, true))};
  in = {as_bytes(padded(step.in.tensors[0], std::ranges::max(step.out.counts), false))};
  if (collide(in[0], out[0], rank)) {
    in[0] = in[0].clone();
  }
}

// Also gather and scatter, where most parts are empty.
void FlatCall::flatten_all_to_all(const Step& step) {
  const auto options = (step.in.tensors.empty() ? step.out : step.in).tensors[0].options();
  in = parts(step.in, false, options);
  out = parts(step.out, true, options);
  for (at::Tensor& input : in) {
    const auto overlaps = [&](const at::Tensor& output) { return overlap(input, output); };
    input = as_bytes(std::ranges::any_of(out, overlaps) ? input.clone() : input);
  }
  std::ranges::transform(out, out.begin(), as_bytes);
}

// A view, or a copy where strides or conjugation need one.
at::Tensor FlatCall::flat(const at::Tensor& tensor, bool reads, bool writes) {
  if (is_plain(tensor) && !copies_) {
    return as_flat(tensor);
  }
  const at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
  if (reads) {
    copy.copy_(tensor);
  }
  if (writes) {
    outputs_.emplace_back(tensor, copy);
  }
  return as_flat(copy);
}

// One for each rank.
Tensors FlatCall::parts(const Side& side, bool is_output, const at::TensorOptions& options) {
  Tensors parts;
  for (const at::Tensor& tensor : side.tensors) {
    parts.push_back(flat(tensor, !is_output, is_output));
  }
  if (parts.size() == side.counts.size()) {
    return parts;
  }
  return (parts.empty() ? at::empty({0}, options) : parts[0]).split_with_sizes(side.counts);
}

// Equal parts in one tensor. Uneven ones are padded.
at::Tensor FlatCall::joined(const Side& side, bool is_output) {
  if (side.tensors.size() == 1) {
    return flat(side.tensors[0], !is_output, is_output);
  }
  const std::int64_t most = std::ranges::max(side.counts);
  at::Tensor whole = at::empty({most * std::ssize(side.counts)}, side.tensors[0].options());
  for (std::int64_t rank = 0; rank < std::ssize(side.counts); ++rank) {
    link(side.tensors[rank], whole.narrow(0, rank * most, most), is_output);
  }
  return whole;
}

// This rank's part, as long as the longest.
at::Tensor FlatCall::padded(const at::Tensor& tensor, std::int64_t length, bool is_output) {
  return tensor.numel() == length ? flat(tensor, !is_output, is_output)
                                  : link(tensor, at::empty({length}, tensor.options()), is_output);
}

// The start of `room` stands for `tensor`.
at::Tensor FlatCall::link(const at::Tensor& tensor, at::Tensor room, bool is_output) {
  const at::Tensor twin = room.narrow(0, 0, tensor.numel()).view(tensor.sizes());
  if (is_output) {
    outputs_.emplace_back(tensor, twin);
  } else {
    twin.copy_(tensor);
  }
  return room;
}

std::vector<FlatCall> flatten(const Steps& steps, int rank, bool premultiplies) {
  // The steps run at the same time, so an output must not overlap an earlier input either.
  const bool copies =
      steps.size() > 1 && (are_entangled(steps) || are_entangled({steps.rbegin(), steps.rend()}));
  std::vector<FlatCall> calls;
  calls.reserve(steps.size());
  for (const Step& step : steps) {
    calls.emplace_back(step, rank, FlatCall::Options{copies, premultiplies});
  }
  return calls;
}

}  // namespace ucc_safe
