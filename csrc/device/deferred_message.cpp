#include "device/deferred_message.h"

#include <ATen/ATen.h>

#include "tensors/interpreter.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

at::Tensor host_buffer(const at::Tensor& bytes, bool pinned) {
  const BelowAutograd guard;
  return at::empty(bytes.sizes(), at::dtype(at::kByte).pinned_memory(pinned));
}

}  // namespace

DeferredMessage::DeferredMessage(TensorOp tensor_op, int tag, std::uint64_t device,
                                 ContextPtr context)
    : TensorCall({std::move(tensor_op)}),
      context_(std::move(context)),
      flat_(ops()[0], 0, {.copies = sends() && tag == 0 && context_->engines().vendor()}),
      start_(current_stream(context_->device())) {
  const c10::DeviceGuard guard(context_->device());
  const at::Tensor& bytes = flat_.out[0];
  static std::byte placeholder;  // a send provides its data through payload()
  envelope = {signature.rank == Signature::kNoRank ? kAnyPeer : flat_.root, tag,
              Bytes(&placeholder, bytes.nbytes()), device};
  polls = sends();
  if (!sends()) {
    // Memory that is not pinned costs nothing until it is used.
    host_ = host_buffer(bytes, device == 0);
    envelope.data = {static_cast<std::byte*>(host_.data_ptr()), host_.nbytes()};
  } else if (device == 0) {
    is_download_requested_ = true;
    download();
  }
  count_as_deferred(1);
}

// Freeing memory that a stream has used calls the device, which would end the process if the device
// has been stopped.
DeferredMessage::~DeferredMessage() {
  if (failure() || context_->has_failed) {
    leak(std::make_shared<std::pair<at::Tensor, FlatCall>>(host_, flat_));
  }
}

void DeferredMessage::on_completing() noexcept {
  TensorCall::on_completing();
  count_as_deferred(-1);
}

void DeferredMessage::count_as_deferred(int change) const {
  if (envelope.device != 0) {
    context_->deferred_messages += change;
    PairCommunicator::pending_launches() += sends() ? change : 0;
  }
}

void DeferredMessage::download() {
  const BelowAutograd guard;
  host_ = host_buffer(flat_.out[0], true);
  host_.copy_(flat_.out[0], /*non_blocking=*/true);
  downloaded_ = std::make_unique<StreamFlag>(current_stream(context_->device()));
  host_data_ = static_cast<const std::byte*>(host_.const_data_ptr());
}

const std::byte* DeferredMessage::payload() {
  const std::byte* const data = host_data_;
  return data != nullptr && downloaded_->is_set() ? data : nullptr;
}

void DeferredMessage::on_granted() {
  if (std::exchange(is_download_requested_, true)) {
    return;
  }
  PairCommunicator& pair = context_->pair(CallKind::Send, envelope.peer);
  pair.post([this, self = shared_from_this(), &pair] {
    context_->engines().check_may_stage(CallKind::Send);
    start_.block(pair.stream());
    record_stream(flat_.out[0], pair.stream());
    download();
  });
}

void DeferredMessage::launch(PairCommunicator& pair) {
  start_.block(pair.stream());
  auto work = std::make_shared<PendingWork>(*this, nullptr);
  const std::scoped_lock lock(pair.launch_mutex);
  pair.launch(flat_.out[0], work);
  work_ = std::move(work);
}

void DeferredMessage::raise_if_lost() const {
  if (const auto failure = work_ ? work_->failure() : std::nullopt) {
    throw Error(*failure);
  }
}

const Event& DeferredMessage::finish_recv(c10::Stream stream) {
  std::call_once(finishing_, [&] {
    const c10::StreamGuard stream_guard(stream);
    const BelowAutograd guard;
    start_.block(stream);
    record_stream(ops()[0].out.tensors[0], stream);
    record_stream(flat_.out[0], stream);
    if (work_) {
      work_->block(stream);
    } else {
      flat_.out[0].copy_(host_, /*non_blocking=*/true);
    }
    flat_.copy_back();
    end_ = std::make_unique<Event>(stream);
  });
  return *end_;
}

void DeferredMessage::order_stream() {
  python::translate_errors([&] {
    raise_if_lost();
    if (!sends()) {
      const c10::Stream stream = current_stream(context_->device());
      context_->with_stop_reason([&] { finish_recv(stream).block(stream); });
    }
  });
}

bool DeferredMessage::has_finished_on_device() {
  return python::translate_errors([&] {
    raise_if_lost();
    const bool finished = context_->with_stop_reason([&] {
      // Wait for the data first, or the copy would block other users of the pooled stream.
      return start_.query() && (!work_ || work_->has_finished_on_device()) &&
             (sends() || finish_recv(pooled_stream(context_->device(), false)).query());
    });
    raise_if_lost();  // an abort ends the kernel too
    return finished;
  });
}

}  // namespace ucc_safe
