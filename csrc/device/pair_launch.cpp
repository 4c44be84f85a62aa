#include "device/pair_launch.h"

#include "tensors/staging.h"

namespace ucc_safe {

void post_to_pair(const std::shared_ptr<DeviceContext>& context, CallKind kind, int peer,
                  std::function<void(PairCommunicator&)> job) {
  PairCommunicator& pair = context->pair(kind, peer);
  pair.post([context, &pair, job = std::move(job)] {
    dedicate_thread_to(context->device());
    try {
      if (!pair.stream) {
        pair.stream = std::make_unique<PrivateStream>(context->device());
      }
      const c10::StreamGuard stream_guard(*pair.stream);
      const BelowAutograd guard;
      job(pair);
    } catch (const std::exception& error) {
      context->fail(error);
    }
  });
}

void connect_pair(DeviceContext& context, PairCommunicator& pair, CallKind kind, int peer) {
  if (pair.connection() != nullptr) {
    return;
  }
  const int self = context.group_info().own_global_rank();
  const int other = context.group_info().ranks[peer];
  auto vendor = context.make_vendor(
      kind == CallKind::Send ? std::vector{self, other} : std::vector{other, self}, true);
  const Gate gate(context.has_gates() && kind == CallKind::Recv);
  vendor->connect_for_messages(context.device());
  pair.set_connection(std::move(vendor), gate);
}

void launch_on_pair(DeviceContext& context, PairCommunicator& pair, FlatCall flat,
                    const PendingWorkPtr& work, Gate::Ticket ticket) {
  work->remember_storage(flat.out[0]);
  context.pending().add(work);
  try {
    if (ticket.word != nullptr) {
      Gate::block(current_stream(context.device()), ticket);
    }
    flat.root = flat.kind == CallKind::Send ? 1 : 0;
    work->set_end(pair.connection()->vendor->launch_messages({&flat, 1}));
    ++context.vendor_calls;
  } catch (...) {
    work->give_up();
    throw;
  }
}

}  // namespace ucc_safe
