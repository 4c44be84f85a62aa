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

bool FlatCall::can_express(const TensorOp& tensor_op) {
  switch (tensor_op.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce:
    case CallKind::ReduceScatter: break;
    case CallKind::Barrier:
    case CallKind::SparseAllReduce: return false;
    default: return true;
  }
  const Operator op = tensor_op.reduction.op;
  switch (tensor_op.reduction.scalar) {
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

FlatCall::FlatCall(const TensorOp& tensor_op, int rank, Options options)
    : kind(tensor_op.signature.kind), root(tensor_op.root), op(operator_for(tensor_op.reduction)) {
  const BelowAutograd guard;
  const Scalar scalar = tensor_op.reduction.scalar;
  double factor = tensor_op.factor;  // applied to a copy, unless the engine applies it
  if (options.premultiplies && tensor_op.reduction.op == Operator::PremulSum &&
      (scalar == Scalar::Float32 || scalar == Scalar::Float64)) {
    op.op_ = c10d::ReduceOp::PREMUL_SUM;
    op.supplement_ = c10::make_intrusive<PremulSupplement>(std::exchange(factor, 1));
  }
  copies_ = options.copies || factor != 1;
  const Access in_place{tensor_op.reads_out, tensor_op.writes_out};
  switch (kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce:
      out = {as_numbers(flat(tensor_op.out.tensors[0], in_place))};
      if (factor != 1) {
        out[0].mul_(factor);
      }
      break;
    case CallKind::ReduceScatter: flatten_reduce_scatter(tensor_op, rank, factor); break;
    case CallKind::AllGather: flatten_all_gather(tensor_op, rank); break;
    case CallKind::Broadcast:
    case CallKind::Send:
    case CallKind::Recv: out = {as_bytes(flat(tensor_op.out.tensors[0], in_place))}; break;
    default: flatten_all_to_all(tensor_op);
  }
}

void FlatCall::copy_back() const {
  const BelowAutograd guard;
  for (const auto& [tensor, copy] : outputs_) {
    tensor.copy_(copy);
  }
}

void FlatCall::flatten_reduce_scatter(const TensorOp& tensor_op, int rank, double factor) {
  in = {as_numbers(joined(tensor_op.in, kInput))};
  out = {
      as_numbers(flat(tensor_op.out.tensors[0], kOutput, std::ranges::max(tensor_op.in.counts)))};
  if (factor != 1) {
    in[0].mul_(factor);
  } else if (collide(out[0], in[0], rank)) {
    in[0] = in[0].clone();
  }
}

void FlatCall::flatten_all_gather(const TensorOp& tensor_op, int rank) {
  out = {as_bytes(joined(tensor_op.out, kOutput))};
  in = {as_bytes(flat(tensor_op.in.tensors[0], kInput, std::ranges::max(tensor_op.out.counts)))};
  if (collide(in[0], out[0], rank)) {
    in[0] = in[0].clone();
  }
}

// Also gather and scatter, where most parts are empty.
void FlatCall::flatten_all_to_all(const TensorOp& tensor_op) {
  const auto options =
      (tensor_op.in.tensors.empty() ? tensor_op.out : tensor_op.in).tensors[0].options();
  in = parts(tensor_op.in, kInput, options);
  out = parts(tensor_op.out, kOutput, options);
  for (at::Tensor& input : in) {
    const auto overlaps = [&](const at::Tensor& output) { return overlap(input, output); };
    input = as_bytes(std::ranges::any_of(out, overlaps) ? input.clone() : input);
  }
  std::ranges::transform(out, out.begin(), as_bytes);
}

// A view, or a copy where strides, conjugation or padding need one.
at::Tensor FlatCall::flat(const at::Tensor& tensor, Access access, std::int64_t padded_length) {
  if (is_plain(tensor) && !copies_ && tensor.numel() >= padded_length) {
    return as_flat(tensor);
  }
  at::Tensor copy = at::empty({std::max(tensor.numel(), padded_length)}, tensor.options());
  stage(tensor, access, copy);
  return copy;
}

// One for each rank.
Tensors FlatCall::parts(const TensorArgs& args, Access access, const at::TensorOptions& options) {
  Tensors parts;
  for (const at::Tensor& tensor : args.tensors) {
    parts.push_back(flat(tensor, access));
  }
  if (parts.size() == args.counts.size()) {
    return parts;
  }
  return (parts.empty() ? at::empty({0}, options) : parts[0]).split_with_sizes(args.counts);
}

// Equal parts in one tensor. Uneven ones are padded.
at::Tensor FlatCall::joined(const TensorArgs& args, Access access) {
  if (args.tensors.size() == 1) {
    return flat(args.tensors[0], access);
  }
  const std::int64_t most = std::ranges::max(args.counts);
  at::Tensor whole = at::empty({most * std::ssize(args.counts)}, args.tensors[0].options());
  for (std::int64_t rank = 0; rank < std::ssize(args.counts); ++rank) {
    stage(args.tensors[rank], access, whole.narrow(0, rank * most, most));
  }
  return whole;
}

// Uses the start of the flat tensor `copy` in place of `tensor`.
void FlatCall::stage(const at::Tensor& tensor, Access access, const at::Tensor& copy) {
  const at::Tensor staged = copy.narrow(0, 0, tensor.numel()).view(tensor.sizes());
  if (access.reads) {
    staged.copy_(tensor);
  }
  if (access.writes) {
    outputs_.emplace_back(tensor, staged);
  }
}

std::vector<FlatCall> flatten(const TensorOps& ops, int rank, bool premultiplies) {
  // The ops run concurrently, so an output must not overlap an earlier input either.
  const bool copies =
      ops.size() > 1 && (ops_overlap(ops) || ops_overlap({ops.rbegin(), ops.rend()}));
  std::vector<FlatCall> calls;
  calls.reserve(ops.size());
  for (const TensorOp& tensor_op : ops) {
    calls.emplace_back(tensor_op, rank, FlatCall::Options{copies, premultiplies});
  }
  return calls;
}

}  // namespace ucc_safe
