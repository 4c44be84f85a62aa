#include "device/device_message.h"

#include <ATen/ATen.h>

#include "common/doorbell.h"
#include "device/deferred_message.h"
#include "device/device_work.h"
#include "tensors/profiler.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

// Stands for a launched message in the P2PMatcher. Like a CheckCall, it holds no tensor.
class MessageCheck final : public Call {
 public:
  MessageCheck(const TensorOp& tensor_op, std::uint64_t device, Seconds limit) {
    static std::byte placeholder;
    signature = tensor_op.signature;
    timeout = limit;
    envelope = {tensor_op.root, 0, Bytes(&placeholder, tensor_op.out.tensors[0].nbytes()), device};
    start_timeout();  // the device waits for it from now on
  }

  Gate::Ticket ticket;

 private:
  void on_matched() override { ticket.open(); }
};

// Null if the message has to be deferred. The pair must be connected.
PendingWorkPtr launch_at_once(DeviceContext& context, PairCommunicator& pair,
                              const TensorOp& tensor_op, std::uint64_t device, Seconds timeout) {
  const bool sends = tensor_op.signature.kind == CallKind::Send;
  const FlatCall flat(tensor_op, 0, {});
  const auto check = std::make_shared<MessageCheck>(tensor_op, device, timeout);
  check->envelope.launched = true;

  const std::scoped_lock lock(pair.launch_mutex);
  check->ticket = pair.issue_ticket();
  if (!context.group().submit_launched(check)) {
    return nullptr;
  }
  const bool is_gated = !sends && !check->done();
  raise_if_failed(*check);
  auto work = std::make_shared<PendingWork>(*check, check);
  try {
    const c10::Stream current = current_stream(context.device());
    if (is_gated) {
      Event(current).block(pair.stream());
    }
    const c10::StreamGuard guard(is_gated ? pair.stream() : current);
    pair.launch(flat.out[0], work, is_gated ? check->ticket : Gate::Ticket());
  } catch (const std::exception& error) {
    throw Error(failure_of(work->name(context.group_info()), context.fail(error)));
  }
  if (is_gated) {
    context.group().hurry(*check);
  }
  return work;
}

// The peer has launched its end on a GPU, so this end's CPU tensor must go through the GPU too.
void relay(DeviceContext& context, PairCommunicator& pair, Call& message) {
  std::vector<std::byte>& data = message.envelope.relay;
  const at::Tensor host = at::from_blob(data.data(), {std::ssize(data)}, at::kByte);
  const at::Tensor bytes = host.to(context.device());
  const auto work = std::make_shared<PendingWork>(message, nullptr);
  {
    const std::scoped_lock lock(pair.launch_mutex);
    pair.launch(bytes, work);
  }
  poll_until([&] { return message.done() || work->has_finished_on_device(); }, [] {});
  if (const auto failure = work->failure()) {
    throw Error(*failure);
  }
  if (message.signature.kind == CallKind::Recv && !message.done()) {
    host.copy_(bytes);
  }
}

}  // namespace

WorkPtr launch_message(const ContextPtr& context, TensorOp tensor_op, const Request& request) {
  const CallKind kind = tensor_op.signature.kind;
  const at::Tensor& tensor = tensor_op.out.tensors[0];
  const bool has_peer = tensor_op.signature.rank != Signature::kNoRank;
  const bool is_direct = request.tag == 0 && tensor.numel() > 0 &&
                         (!has_peer || tensor_op.root != context->group_info().rank);
  const std::uint64_t device = is_direct ? context->engines().identity_for_messages() : 0;
  if (device == 0) {
    context->engines().check_may_stage(kind);
  } else if (kind == CallKind::Send || (has_peer && is_plain(tensor) && context->has_gates())) {
    PairCommunicator& pair = context->pair(kind, tensor_op.root);
    const bool is_first = kind == CallKind::Recv && !pair.was_requested.exchange(true);
    if (is_first && !pair.is_connected()) {
      // Blocks briefly: the sender's DeviceWatchdog answers, whatever the sender is doing. Without
      // it the recv would be deferred, and torch.cuda.synchronize() would not cover it.
      const auto handshake = std::make_shared<MessageCheck>(tensor_op, device, request.timeout);
      handshake->envelope.connects = true;
      context->run(handshake);
    }
    if (pair.is_connected()) {
      const ProfiledLaunch profiled({tensor_op});
      if (auto work = launch_at_once(*context, pair, tensor_op, device, request.timeout)) {
        // A first message is the most likely to mismatch, so its wait() also waits for the check.
        return c10::make_intrusive<DeviceWork>(context, std::move(work), Tensors{tensor},
                                               tensor_op.root, is_first);
      }
    }
  }
  TensorOps ops{std::move(tensor_op)};
  auto storage_guard = std::make_unique<StorageGuard>(ops, &context->group());
  const auto call =
      std::make_shared<DeferredMessage>(std::move(ops[0]), request.tag, device, context);
  call->set_storage_guard(std::move(storage_guard));
  return start_call(context->shared_group(), call, request);
}

WorkPtr capture_messages(const ContextPtr& context, const TensorOps& ops) {
  std::vector<FlatCall> calls;
  for (const TensorOp& tensor_op : ops) {
    calls.emplace_back(tensor_op, 0, FlatCall::Options());
  }
  {
    const std::scoped_lock lock(context->launch_state().mutex);
    context->has_untracked_kernels = true;
    context->engines().vendor()->launch_together(calls)->synchronize();
  }
  std::ranges::for_each(calls, &FlatCall::copy_back);
  context->engines().vendor_calls += calls.size();
  const auto work = std::make_shared<PendingWork>(MessageCheck(ops[0], 0, kForever), nullptr);
  work->set_end(std::make_shared<const Event>(current_stream(context->device())));
  return c10::make_intrusive<DeviceWork>(context, work, outputs_of(ops), ops[0].root);
}

void DeviceDirectPath::accept(int receiver) {
  PairCommunicator& pair = context_->pair(CallKind::Send, receiver);
  pair.post([&pair] { pair.connect(); });
}

void DeviceDirectPath::carry(CallPtr message) {
  PairCommunicator& pair = context_->pair(message->signature.kind, message->envelope.peer);
  pair.post([&context = *context_, &pair, message = std::move(message)] {
    pair.connect();
    if (message->done()) {
      return;
    }
    if (auto* deferred = dynamic_cast<DeferredMessage*>(message.get())) {
      deferred->launch(pair);
    } else if (!message->envelope.connects) {
      relay(context, pair, *message);
    }
    message->awaits_launch = false;
    Doorbell::own().ring();
  });
}

}  // namespace ucc_safe
