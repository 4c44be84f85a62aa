#include "device/host_calls.h"

#include "tensors/callback_executor.h"
#include "tensors/sparse.h"
#include "tensors/staging.h"

namespace ucc_safe {

CheckCall::CheckCall(const TensorOps& ops, Seconds limit) {
  signature = ops.front().signature;
  bytes = total_bytes(ops);
  timeout = limit;
  std::ranges::transform(ops, std::back_inserter(ops_), sizes_only);
}

Task CheckCall::run(Guard& guard) {
  for (const Op& sizes : ops_) {
    co_await guard.compare(sizes);
  }
  ticket.open();
  if (selects_engines_for != nullptr) {
    const std::shared_ptr<Store> store = selects_engines_for->store();
    co_await selects_engines_for->engines().decide(guard, store, timeout);
  }
  if (!commits_transfer) {
    co_return;
  }
  is_compared = true;
  // Resuming on each change tells the watchdog that this call has not stalled.
  while (!is_transferred) {
    const std::uint64_t seen = transfer_progress;
    co_await until([&] { return is_transferred || transfer_progress != seen; });
  }
  // Commit. UCC can report success with wrong data when a rank has failed, but that rank never
  // joins this barrier.
  const Op barrier;
  co_await guard.run(barrier);
}

StagedCall::StagedCall(TensorOps host_ops, const DeviceContext& context, c10::Stream stream,
                       Seconds limit)
    : ops_(std::move(host_ops)),
      rank_(context.group_info().rank),
      size_(context.group_info().size()),
      device_(context.device()),
      downloaded_(stream) {
  signature = ops_.front().signature;
  bytes = total_bytes(ops_);
  timeout = limit;
  polls = true;
}

Task StagedCall::run(Guard& guard) {
  co_await until([&] { return downloaded_.is_set(); });
  for (const TensorOp& tensor_op : ops_) {
    if (tensor_op.signature.kind == CallKind::SparseAllReduce) {
      co_await sparse_all_reduce(guard, tensor_op, rank_, size_);
    } else {
      const Staging staging(tensor_op, rank_);
      co_await guard.run(staging.op());
    }
  }
  ticket.open();
}

// Freeing pinned memory calls the device, which the progress thread must not do. On a device that
// has been stopped, it would end the process.
void StagedCall::on_completed(std::shared_ptr<Call> self) noexcept {
  if (failure()) {
    leak(std::move(self));
  } else {
    CallbackExecutor::instance().post(
        {[ops = std::move(ops_), device = device_] { dedicate_thread_to(device); }});
  }
}

DeviceBarrier::DeviceBarrier(c10::Stream stream) : TensorCall(TensorOps(1)), drained_(stream) {
  polls = true;
}

Task DeviceBarrier::run(Guard& guard) {
  co_await until([&] { return drained_.is_set(); });
  const Op barrier;
  co_await guard.run(barrier);
}

}  // namespace ucc_safe
