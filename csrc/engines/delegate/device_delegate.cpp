#include "engines/delegate/device_delegate.h"

#include <ATen/ATen.h>

#include "backend/staging.h"
#include "base/error.h"

namespace ucc_safe {
namespace {

using kernels::Operator;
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

// These take flat tensors.

at::Tensor as_bytes(const at::Tensor& flat) { return flat.view(at::kByte); }

at::Tensor as_numbers(const at::Tensor& flat) {
  const at::ScalarType dtype = flat.scalar_type();
  return flat.view(dtype == at::kBool ? at::kByte : c10::toRealValueType(dtype));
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

// Unlike wait(), this never blocks the host.
DeviceDelegate::WorkPtr ordered(DeviceDelegate::WorkPtr work) {
  if (work) {
    work->synchronize();
  }
  return work;
}

}  // namespace

// Flat views of a step's tensors, or flat copies where strides or conjugation need them.
class DeviceDelegate::Buffers {
 public:
  at::Tensor flat(const at::Tensor& tensor, bool reads, bool writes) {
    if (is_plain(tensor)) {
      return tensor.as_strided({tensor.numel()}, {1});
    }
    const at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
    if (reads) {
      copy.copy_(tensor);
    }
    if (writes) {
      outputs_.emplace_back(tensor, copy);
    }
    return flat(copy, false, false);
  }

  at::Tensor in_place(const Step& step) {
    return flat(step.out.tensors[0], step.reads_out, step.writes_out);
  }

  // One for each rank.
  Tensors parts(const Side& side, bool is_output, const at::TensorOptions& options) {
    Tensors parts;
    for (const at::Tensor& tensor : side.tensors) {
      parts.push_back(flat(tensor, !is_output, is_output));
    }
    if (parts.size() == side.counts.size()) {
      return parts;
    }
    return (parts.empty() ? at::empty({0}, options) : parts[0]).split_with_sizes(side.counts);
  }

  // Equal parts in one tensor, as NCCL wants them. Uneven ones are padded.
  at::Tensor joined(const Side& side, bool is_output) {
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
  at::Tensor padded(const at::Tensor& tensor, std::int64_t length, bool is_output) {
    return tensor.numel() == length
               ? flat(tensor, !is_output, is_output)
               : link(tensor, at::empty({length}, tensor.options()), is_output);
  }

  void copy_back() const {
    for (const auto& [tensor, copy] : outputs_) {
      tensor.copy_(copy);
    }
  }

 private:
  // The start of `room` stands for `tensor`.
  at::Tensor link(const at::Tensor& tensor, at::Tensor room, bool is_output) {
    const at::Tensor twin = room.narrow(0, 0, tensor.numel()).view(tensor.sizes());
    if (is_output) {
      outputs_.emplace_back(tensor, twin);
    } else {
      twin.copy_(tensor);
    }
    return room;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;  // and the copy of each
};

DeviceDelegate::DeviceDelegate(std::string name, c10::intrusive_ptr<c10d::Backend> backend,
                               c10::intrusive_ptr<SealedStore> store)
    : name_(std::move(name)), backend_(std::move(backend)), store_(std::move(store)) {}

bool DeviceDelegate::serves(const Step& step) {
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

void DeviceDelegate::try_out(c10::Device device) {
  constexpr std::int64_t kCount = 1024;
  const BelowAutograd guard;
  const std::int64_t size = backend_->getSize();
  // After this, sends and recvs use the same communicator, and nothing needs the store.
  backend_->eagerConnectSingleDevice(device);
  const at::Tensor pattern = at::arange(1, kCount + 1, at::kLong);
  Tensors tensors{(pattern * (backend_->getRank() + 1)).to(device)};
  ordered(backend_->allreduce(tensors));
  if (!tensors[0].cpu().equal(pattern * (size * (size + 1) / 2))) {
    throw EngineError("its test collective gave a wrong sum");
  }
}

DeviceDelegate::WorkPtr DeviceDelegate::launch(const Step& step) {
  const BelowAutograd guard;
  Buffers buffers;
  WorkPtr work;
  switch (step.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce: work = reduce(step, buffers); break;
    case CallKind::ReduceScatter: work = reduce_scatter(step, buffers); break;
    case CallKind::Broadcast: work = broadcast(step, buffers); break;
    case CallKind::AllGather: work = all_gather(step, buffers); break;
    default: work = all_to_all(step, buffers);
  }
  ordered(work);
  buffers.copy_back();
  return work;
}

DeviceDelegate::WorkPtr DeviceDelegate::reduce(const Step& step, Buffers& buffers) {
  Tensors tensors{as_numbers(buffers.in_place(step))};
  if (step.factor != 1) {
    tensors[0] = (step.writes_out ? tensors[0] : tensors[0].clone()).mul_(step.factor);
  }
  if (step.signature.kind == CallKind::AllReduce) {
    c10d::AllreduceOptions options;
    options.reduceOp = operator_for(step.reduction);
    return backend_->allreduce(tensors, options);
  }
  c10d::ReduceOptions options;
  options.reduceOp = operator_for(step.reduction);
  options.rootRank = step.root;
  return backend_->reduce(tensors, options);
}

DeviceDelegate::WorkPtr DeviceDelegate::reduce_scatter(const Step& step, Buffers& buffers) {
  at::Tensor input = as_numbers(buffers.joined(step.in, false));
  at::Tensor output =
      as_numbers(buffers.padded(step.out.tensors[0], std::ranges::max(step.in.counts), true));
  if (step.factor != 1) {
    input = input.clone().mul_(step.factor);
  } else if (collide(output, input, backend_->getRank())) {
    input = input.clone();
  }
  c10d::ReduceScatterOptions options;
  options.reduceOp = operator_for(step.reduction);
  return backend_->_reduce_scatter_base(output, input, options);
}

DeviceDelegate::WorkPtr DeviceDelegate::broadcast(const Step& step, Buffers& buffers) {
  Tensors tensors{as_bytes(buffers.in_place(step))};
  c10d::BroadcastOptions options;
  options.rootRank = step.root;
  return backend_->broadcast(tensors, options);
}

DeviceDelegate::WorkPtr DeviceDelegate::all_gather(const Step& step, Buffers& buffers) {
  at::Tensor output = as_bytes(buffers.joined(step.out, true));
  at::Tensor input =
      as_bytes(buffers.padded(step.in.tensors[0], std::ranges::max(step.out.counts), false));
  if (collide(input, output, backend_->getRank())) {
    input = input.clone();
  }
  return backend_->_allgather_base(output, input);
}

// Also gather and scatter, where most parts are empty.
DeviceDelegate::WorkPtr DeviceDelegate::all_to_all(const Step& step, Buffers& buffers) {
  const auto options = (step.in.tensors.empty() ? step.out : step.in).tensors[0].options();
  Tensors inputs = buffers.parts(step.in, false, options);
  Tensors outputs = buffers.parts(step.out, true, options);
  for (at::Tensor& input : inputs) {
    const auto overlaps = [&](const at::Tensor& output) { return overlap(input, output); };
    input = as_bytes(std::ranges::any_of(outputs, overlaps) ? input.clone() : input);
  }
  std::ranges::transform(outputs, outputs.begin(), as_bytes);
  return backend_->alltoall(outputs, inputs);
}

void DeviceDelegate::exchange(const Steps& messages) {
  const BelowAutograd guard;
  Buffers buffers;
  std::vector<Tensors> tensors;
  for (const Step& step : messages) {
    tensors.push_back({as_bytes(buffers.in_place(step))});
  }
  backend_->startCoalescing();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    messages[i].signature.kind == CallKind::Send ? backend_->send(tensors[i], messages[i].root, 0)
                                                 : backend_->recv(tensors[i], messages[i].root, 0);
  }
  ordered(backend_->endCoalescing());
  buffers.copy_back();
}

void DeviceDelegate::abort() {
  store_->close();
  backend_->abort();
}

void DeviceDelegate::shut_down() {
  store_->close();
  backend_->shutdown();
}

}  // namespace ucc_safe
