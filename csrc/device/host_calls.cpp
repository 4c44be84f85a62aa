#include "device/host_calls.h"

#include "tensors/callback_executor.h"
#include "tensors/interpreter.h"
#include "tensors/sparse.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

// For Collectives::compare, which reads nothing but sizes.
Op outline_of(const Step& step) {
  static std::byte nowhere;
  Op op{step.signature, {}, {}, c10::elementSize(step.dtype), step.root, step.reduction};
  if (is_pairwise(step.signature.kind)) {
    for (std::size_t member = 0; member < step.in.counts.size(); ++member) {
      op.in.emplace_back(&nowhere, step.in.counts[member] * op.element_size);
      op.out.emplace_back(&nowhere, step.out.counts[member] * op.element_size);
    }
  }
  return op;
}

}  // namespace

CheckCall::CheckCall(const Steps& steps, Seconds limit) {
  signature = steps.front().signature;
  timeout = limit;
  std::ranges::transform(steps, std::back_inserter(outlines_), outline_of);
}

Task CheckCall::run(Collectives& collectives) {
  for (const Op& outline : outlines_) {
    co_await collectives.compare(outline);
  }
  ticket.open();
  if (decides_for != nullptr) {
    const std::shared_ptr<Store> store = decides_for->store();
    co_await decides_for->engines().decide(collectives, store, timeout);
  }
  if (!confirms_transfer) {
    co_return;
  }
  is_compared = true;
  // Waking for each bit of progress tells the group that this call has not stalled.
  while (!is_transferred) {
    const std::uint64_t seen = transfer_progress;
    co_await until([&] { return is_transferred || transfer_progress != seen; });
  }
  // UCC can report success with wrong data when a rank has failed, and that rank never confirms.
  const Op barrier;
  co_await collectives.run(barrier);
}

StagedCall::StagedCall(Steps host_steps, const DeviceContext& context, c10::Stream stream,
                       Seconds limit)
    : steps_(std::move(host_steps)),
      rank_(context.party().rank),
      size_(context.party().size()),
      device_(context.device()),
      downloaded_(stream, python::check_signals) {
  signature = steps_.front().signature;
  timeout = limit;
  polls = true;
}

Task StagedCall::run(Collectives& collectives) {
  co_await until([&] { return downloaded_.is_set(); });
  for (const Step& step : steps_) {
    if (step.signature.kind == CallKind::SparseAllReduce) {
      co_await sparse_all_reduce(collectives, step, rank_, size_);
    } else {
      const Staging staging(step, rank_);
      co_await collectives.run(staging.op());
    }
  }
  ticket.open();
}

// Freeing pinned memory calls the device, which the progress thread must not do. On a device that
// has been stopped, it would end the process.
void StagedCall::on_settled(std::shared_ptr<Call> self) noexcept {
  if (failure()) {
    leak(std::move(self));
  } else {
    Callbacks::instance().post(
        [steps = std::move(steps_), device = device_] { dedicate_thread_to(device); }, 0, group());
  }
}

DeviceBarrier::DeviceBarrier(c10::Stream stream)
    : TensorCall(Steps(1)), drained_(stream, python::check_signals) {
  polls = true;
}

Task DeviceBarrier::run(Collectives& collectives) {
  co_await until([&] { return drained_.is_set(); });
  const Op barrier;
  co_await collectives.run(barrier);
}

}  // namespace ucc_safe
