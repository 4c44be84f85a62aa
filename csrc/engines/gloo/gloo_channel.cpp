#include "engines/gloo/gloo_channel.h"

#include <ATen/ATen.h>

#include <condition_variable>
#include <deque>

#include "common/blocking_pool.h"
#include "common/codec.h"
#include "common/doorbell.h"
#include "common/process.h"

namespace ucc_safe {
namespace {

// Frames start with their length, since Gloo does not report how much it received.
using Length = std::uint64_t;
constexpr std::size_t kMaxFrame = 512 * kKiB;
constexpr std::size_t kFramesInFlight = 8;  // to one peer
constexpr int kTag = 0;
constexpr int kUnusedTag = 1;

struct PeerFrame {
  int peer = 0;
  std::vector<std::byte> bytes;
};

std::vector<at::Tensor> as_tensors(std::vector<std::byte>& bytes) {
  return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
}

}  // namespace

struct GlooChannel::Shared {
  void read() {
    std::vector<std::byte> buffer(sizeof(Length) + kMaxFrame);
    auto tensors = as_tensors(buffer);
    for (int failures = 0; failures < gloo->getSize();) {
      try {
        const auto work = gloo->recvAnysource(tensors, kTag);
        if (!note_reading(work) || !work->wait()) {
          return;
        }
        Length length = 0;
        std::memcpy(&length, buffer.data(), sizeof length);
        if (length > kMaxFrame) {
          return;
        }
        const ConstBytes frame = std::span(buffer).subspan(sizeof length, length);
        const std::scoped_lock lock(mutex);
        if (!closed) {
          received.push_back({work->sourceRank(), {frame.begin(), frame.end()}});
        }
      } catch (const std::exception&) {
        ++failures;  // a sender is gone; the failure detector reports that
      }
      Doorbell::own().ring();
    }
  }

  bool note_reading(const c10::intrusive_ptr<c10d::Work>& work) {
    const std::scoped_lock lock(mutex);
    reading = work;
    return !disconnected;
  }

  void write() {
    std::unique_lock lock(mutex);
    while (true) {
      wakeup.wait(lock, [&] { return !outgoing.empty() || closed; });
      if (outgoing.empty()) {
        return;
      }
      PeerFrame& frame = outgoing.front();
      lock.unlock();
      std::string failure;
      try {
        auto tensors = as_tensors(frame.bytes);
        gloo->send(tensors, frame.peer, kTag)->wait();
      } catch (const std::exception& error) {
        failure = error.what();
      }
      lock.lock();
      send_error = send_error.empty() ? failure : send_error;
      --unsent[frame.peer];
      outgoing.pop_front();
      Doorbell::own().ring();
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo;
  std::mutex mutex;  // guards the rest
  std::condition_variable wakeup;
  std::deque<PeerFrame> outgoing;
  std::vector<std::size_t> unsent;  // by peer
  std::deque<PeerFrame> received;
  std::string send_error;
  c10::weak_intrusive_ptr<c10d::Work> reading{c10::intrusive_ptr<c10d::Work>()};
  bool disconnected = false;
  bool closed = false;
};

GlooChannel::GlooChannel(c10::intrusive_ptr<c10d::Backend> gloo)
    : shared_(std::make_shared<Shared>()) {
  shared_->unsent.resize(gloo->getSize());
  shared_->gloo = std::move(gloo);
  run_in_pool([shared = shared_] { shared->read(); });
}

GlooChannel::~GlooChannel() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closed = true;
  shared_->received.clear();
  shared_->wakeup.notify_one();
}

std::size_t GlooChannel::max_frame() const { return kMaxFrame; }

bool GlooChannel::try_send(int peer, ConstBytes head, ConstBytes body) {
  if (unflushed(peer) >= kFramesInFlight) {
    return false;
  }
  PeerFrame frame{peer, {}};
  const Length length = head.size() + body.size();
  frame.bytes.reserve(sizeof length + length);
  for (const ConstBytes part : {bytes_of(length), head, body}) {
    frame.bytes.insert(frame.bytes.end(), part.begin(), part.end());
  }
  if (!std::exchange(has_writer_, true)) {
    run_in_pool([shared = shared_] { shared->write(); });
  }
  const std::scoped_lock lock(shared_->mutex);
  shared_->outgoing.push_back(std::move(frame));
  ++shared_->unsent[peer];
  shared_->wakeup.notify_one();
  return true;
}

std::size_t GlooChannel::unflushed(int peer) {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->unsent[peer];
}

bool GlooChannel::poll(Receiver& receiver) {
  std::deque<PeerFrame> frames;
  {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->received.empty() && !shared_->send_error.empty()) {
      throw EngineError(shared_->send_error);
    }
    if (shared_->received.empty()) {
      return false;
    }
    frames.swap(shared_->received);
  }
  for (const PeerFrame& frame : frames) {
    receiver.on_frame(frame.peer, frame.bytes);
  }
  return true;
}

// Gloo has no abort, but an expired wait closes all connections and fails all work on them.
void GlooChannel::disconnect() {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->disconnected = true;
    if (const auto work = shared_->reading.lock()) {
      work->abort();
    }
  }
  std::vector<std::byte> byte(1);
  auto tensors = as_tensors(byte);
  try {
    shared_->gloo->recvAnysource(tensors, kUnusedTag)->wait(1ms);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it always expires
  }
}

}  // namespace ucc_safe
