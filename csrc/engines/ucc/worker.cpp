#include "engines/ucc/worker.h"

#include "common/admission.h"
#include "common/hash.h"

namespace ucc_safe::ucc {
namespace {

constexpr std::uint64_t kSenderMask = (1 << 20) - 1;  // the other bits of a tag select the inbox
constexpr std::size_t kMaxFrame = 255 * kKiB;
constexpr std::size_t kLargeFrame = 64 * kKiB;  // from this size up, buffers are pooled
constexpr std::size_t kSpareBuffers = 16;
constexpr std::size_t kFramesInFlight = 16;  // to one peer

std::uint64_t inbox_of(GroupId group, int rank) { return mix(group, rank) & ~kSenderMask; }

}  // namespace

std::shared_ptr<Worker> Worker::shared(const Config& config) {
  struct Registry {
    std::mutex mutex;
    std::map<const Config*, std::weak_ptr<Worker>> workers;
  };
  auto& registry = per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  std::shared_ptr<Worker> worker = registry.workers[&config].lock();
  if (!worker) {
    registry.workers[&config] = worker = std::make_shared<Worker>(config);
  }
  return worker;
}

Worker::Worker(const Config& config)
    : context_(open_ucx(config)), worker_(nullptr, api_.ucp_worker_destroy) {
  ScopedLog log;
  const GuardedScope guarded;
  ucp_worker_params_t worker_params{};
  worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  worker_params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check_ucx(api_.ucp_worker_create(context_.get(), &worker_params, &worker), "making a UCX worker",
            log);
  worker_.reset(worker);

  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check_ucx(api_.ucp_worker_query(worker, &attributes), "asking UCX for its address", log);
  address_.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  api_.ucp_worker_release_address(worker, attributes.address);
}

Worker::~Worker() {
  ScopedLog ignored;
  for (const auto& [address, endpoint] : endpoints_) {
    close(*endpoint);
  }
  for (Stopwatch waited; !abandoned_.empty() && waited.elapsed() < 100ms;) {
    progress();
  }
  worker_.reset();
  context_.reset();
}

void Worker::poll_ignoring_errors() {
  const std::scoped_lock lock(mutex_);
  ScopedLog ignored;
  progress();
}

// A forced close needs nothing from the peer.
void Worker::close(Endpoint& endpoint) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  track_request(abandoned_.emplace_back(), api_.ucp_ep_close_nbx(endpoint.handle, &params));
}

// Channels that have used a failed connection may have lost frames, so they keep it and its error.
// Others get a new one.
std::shared_ptr<Worker::Endpoint> Worker::endpoint(const std::string& address) {
  ScopedLog log;
  progress();
  if (const auto known = endpoints_.find(address); known != endpoints_.end()) {
    if (known->second->status == UCS_OK) {
      return known->second;
    }
    close(*endpoints_.extract(known).mapped());
  }
  const auto endpoint = std::make_shared<Endpoint>();
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* self, ucp_ep_h, ucs_status_t status) {
                          static_cast<Endpoint*>(self)->status = status;
                        },
                        endpoint.get()};
  check_ucx(api_.ucp_ep_create(worker_.get(), &params, &endpoint->handle), "connecting", log);
  return endpoints_[address] = endpoint;
}

Worker::Frame Worker::new_frame(std::size_t size) {
  Frame frame;
  frame.size = size;
  if (size >= kLargeFrame && !spare_buffers_.empty()) {
    frame.bytes = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  } else {
    frame.bytes =
        std::make_unique_for_overwrite<std::byte[]>(size >= kLargeFrame ? kMaxFrame : size);
  }
  return frame;
}

void Worker::recycle(Frame frame) {
  if (frame.size >= kLargeFrame && spare_buffers_.size() < kSpareBuffers) {
    spare_buffers_.push_back(std::move(frame.bytes));
  }
}

void Worker::track_request(Frame& frame, ucs_status_ptr_t started) {
  frame.request = UCS_PTR_IS_PTR(started) ? started : nullptr;
  frame.status = UCS_PTR_STATUS(started);
}

bool Worker::is_complete(Frame& frame) const {
  if (frame.request != nullptr) {
    frame.status = api_.ucp_request_check_status(frame.request);
    if (frame.status != UCS_INPROGRESS) {
      api_.ucp_request_free(std::exchange(frame.request, nullptr));
    }
  }
  return frame.request == nullptr;
}

void Worker::progress() {
  api_.ucp_worker_progress(worker_.get());
  ucp_tag_recv_info_t info{};
  while (ucp_tag_message_h message = api_.ucp_tag_probe_nb(worker_.get(), 0, 0, 1, &info)) {
    const auto inbox = inboxes_.find(info.sender_tag & ~kSenderMask);
    Frame fresh = new_frame(std::min(info.length, kMaxFrame));
    Frame& frame =
        inbox == inboxes_.end()
            ? abandoned_.emplace_back(std::move(fresh))
            : inbox->second[static_cast<int>(info.sender_tag & kSenderMask)].emplace_back(
                  std::move(fresh));
    const ucp_request_param_t params{};
    track_request(frame, api_.ucp_tag_msg_recv_nbx(worker_.get(), frame.bytes.get(), frame.size,
                                                   message, &params));
  }
  std::erase_if(abandoned_, [&](Frame& frame) { return is_complete(frame); });
}

void Worker::abandon(Frames frames) { std::ranges::move(frames, std::back_inserter(abandoned_)); }

WorkerChannel::WorkerChannel(std::shared_ptr<Worker> worker, GroupId group, int rank,
                             std::vector<std::string> addresses)
    : worker_(std::move(worker)),
      group_(group),
      inbox_(inbox_of(group, rank)),
      rank_(rank),
      addresses_(std::move(addresses)) {
  const std::scoped_lock lock(worker_->mutex_);
  worker_->inboxes_[inbox_];
}

WorkerChannel::~WorkerChannel() {
  const std::scoped_lock lock(worker_->mutex_);
  for (auto& [peer, frames] : worker_->inboxes_[inbox_]) {
    worker_->abandon(std::move(frames));
  }
  for (auto& [peer, frames] : sent_) {
    worker_->abandon(std::move(frames));
  }
  worker_->inboxes_.erase(inbox_);
}

std::size_t WorkerChannel::max_frame() const { return kMaxFrame; }

bool WorkerChannel::try_send(int peer, ConstBytes head, ConstBytes body) {
  Worker::Frames& sent = sent_[peer];
  if (sent.size() >= kFramesInFlight) {
    return false;
  }
  const std::scoped_lock lock(worker_->mutex_);
  const LogScope scope(log_);
  auto& endpoint = endpoints_[peer];
  endpoint = endpoint != nullptr ? endpoint : worker_->endpoint(addresses_[peer]);
  check_ucx(endpoint->status, "a connection", log_);
  Worker::Frame& frame = sent.emplace_back(worker_->new_frame(head.size() + body.size()));
  copy_bytes(frame.bytes.get(), head);
  copy_bytes(frame.bytes.get() + head.size(), body);
  const ucp_request_param_t params{};
  worker_->track_request(
      frame, worker_->api_.ucp_tag_send_nbx(endpoint->handle, frame.bytes.get(), frame.size,
                                            inbox_of(group_, peer) | rank_, &params));
  reclaim(sent);
  return true;
}

std::size_t WorkerChannel::unflushed(int peer) { return sent_[peer].size(); }

bool WorkerChannel::reclaim(Worker::Frames& sent) {
  const std::size_t before = sent.size();
  for (; !sent.empty() && worker_->is_complete(sent.front()); sent.pop_front()) {
    check_ucx(sent.front().status, "sending", log_);
    worker_->recycle(std::move(sent.front()));
  }
  return sent.size() < before;
}

bool WorkerChannel::poll(Receiver& receiver) {
  const std::scoped_lock lock(worker_->mutex_);
  const LogScope scope(log_);
  worker_->progress();
  bool advanced = false;
  for (auto& [peer, frames] : worker_->inboxes_[inbox_]) {
    for (; !frames.empty() && worker_->is_complete(frames.front()); frames.pop_front()) {
      check_ucx(frames.front().status, "receiving", log_);
      receiver.on_frame(peer, {frames.front().bytes.get(), frames.front().size});
      worker_->recycle(std::move(frames.front()));
      advanced = true;
    }
  }
  for (auto& [peer, sent] : sent_) {
    advanced |= reclaim(sent);
  }
  return advanced;
}

}  // namespace ucc_safe::ucc
