#include "backend/device/device_delegate.h"

#include <ATen/ATen.h>

#include "backend/staging.h"
#include "base/error.h"

namespace ucc_safe {
namespace {

template <typename Options>
Options options_of(const FlatCall& call) {
  Options options;
  if constexpr (requires { options.reduceOp; }) {
    options.reduceOp = call.op;
  }
  if constexpr (requires { options.rootRank; }) {
    options.rootRank = call.root;
  }
  return options;
}

// Unlike wait(), this never blocks the host.
DeviceDelegate::WorkPtr ordered(DeviceDelegate::WorkPtr work) {
  if (work) {
    work->synchronize();
  }
  return work;
}

}  // namespace

DeviceDelegate::DeviceDelegate(std::string name, c10::intrusive_ptr<c10d::Backend> backend,
                               c10::intrusive_ptr<SealedStore> store)
    : name_(std::move(name)), backend_(std::move(backend)), store_(std::move(store)) {}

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
  FlatCall call(step, backend_->getRank());
  WorkPtr work = ordered(hand_over(call));
  call.copy_back();
  return work;
}

DeviceDelegate::WorkPtr DeviceDelegate::hand_over(FlatCall& call) {
  switch (call.kind) {
    case CallKind::AllReduce:
      return backend_->allreduce(call.out, options_of<c10d::AllreduceOptions>(call));
    case CallKind::Reduce: return backend_->reduce(call.out, options_of<c10d::ReduceOptions>(call));
    case CallKind::ReduceScatter:
      return backend_->_reduce_scatter_base(call.out[0], call.in[0],
                                            options_of<c10d::ReduceScatterOptions>(call));
    case CallKind::Broadcast:
      return backend_->broadcast(call.out, options_of<c10d::BroadcastOptions>(call));
    case CallKind::AllGather: return backend_->_allgather_base(call.out[0], call.in[0]);
    case CallKind::Send: return backend_->send(call.out, call.root, 0);
    case CallKind::Recv: return backend_->recv(call.out, call.root, 0);
    default: return backend_->alltoall(call.out, call.in);
  }
}

DeviceDelegate::WorkPtr DeviceDelegate::exchange(const Steps& messages) {
  const BelowAutograd guard;
  std::vector<FlatCall> calls;
  for (const Step& step : messages) {
    calls.emplace_back(step, backend_->getRank());
  }
  backend_->startCoalescing();
  try {
    for (FlatCall& call : calls) {
      hand_over(call);
    }
  } catch (...) {
    backend_->endCoalescing();  // NCCL's group is the thread's, and would swallow all later calls
    throw;
  }
  WorkPtr work = ordered(backend_->endCoalescing());
  std::ranges::for_each(calls, &FlatCall::copy_back);
  return work;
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
