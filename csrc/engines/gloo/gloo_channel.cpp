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

// A frame is its length and its bytes, since Gloo does not tell how much it has received. An empty
// one ends the reader.
using Length = std::uint64_t;
constexpr std::size_t kMaxFrame = 512 * kKiB;
constexpr std::size_t kFramesInFlight = 8;  // to one peer
constexpr int kTag = 0;

struct Fragment {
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
        work->wait();
        Length length = 0;
        std::memcpy(&length, buffer.data(), sizeof length);
        if (length == 0 || length > kMaxFrame) {
          return;
        }
        const ConstBytes frame = std::span(buffer).subspan(sizeof length, length);
        const std::scoped_lock lock(mutex);
        if (!closed) {
          received.push_back({work->sourceRank(), {frame.begin(), frame.end()}});
        }
      } catch (const std::exception&) {
        ++failures;  // a sender is gone, which is for the monitor to report
      }
      Doorbell::own().ring();
    }
  }

  void write() {
    std::unique_lock lock(mutex);
    while (true) {
      wakeup.wait(lock, [&] { return !outgoing.empty() || closed; });
      if (outgoing.empty()) {
        return;
      }
      Fragment& fragment = outgoing.front();
      lock.unlock();
      std::string failure;
      try {
        auto tensors = as_tensors(fragment.bytes);
        gloo->send(tensors, fragment.peer, kTag)->wait();
      } catch (const std::exception& error) {
        failure = error.what();
      }
      lock.lock();
      trouble = trouble.empty() ? failure : trouble;
      --unsent[fragment.peer];
      outgoing.pop_front();
      Doorbell::own().ring();
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo;
  std::mutex mutex;  // guards the rest
  std::condition_variable wakeup;
  std::deque<Fragment> outgoing;
  std::vector<std::size_t> unsent;  // by peer
  std::deque<Fragment> received;
  std::string trouble;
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

void GlooChannel::enqueue(int peer, ConstBytes head, ConstBytes body) {
  Fragment fragment{peer, {}};
  const Length length = head.size() + body.size();
  fragment.bytes.reserve(sizeof length + length);
  for (const ConstBytes part : {bytes_of(length), head, body}) {
    fragment.bytes.insert(fragment.bytes.end(), part.begin(), part.end());
  }
  if (!std::exchange(has_writer_, true)) {
    run_in_pool([shared = shared_] { shared->write(); });
  }
  const std::scoped_lock lock(shared_->mutex);
  shared_->outgoing.push_back(std::move(fragment));
  ++shared_->unsent[peer];
  shared_->wakeup.notify_one();
}

bool GlooChannel::try_send(int peer, ConstBytes head, ConstBytes body) {
  if (unflushed(peer) >= kFramesInFlight) {
    return false;
  }
  enqueue(peer, head, body);
  return true;
}

std::size_t GlooChannel::unflushed(int peer) {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->unsent[peer];
}

bool GlooChannel::poll(Receiver& receiver) {
  std::deque<Fragment> fragments;
  {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->received.empty() && !shared_->trouble.empty()) {
      throw EngineError(shared_->trouble);
    }
    if (shared_->received.empty()) {
      return false;
    }
    fragments.swap(shared_->received);
  }
  for (const Fragment& fragment : fragments) {
    receiver.on_frame(fragment.peer, fragment.bytes);
  }
  return true;
}

void GlooChannel::hang_up() {
  const c10d::Backend& gloo = *shared_->gloo;
  enqueue((gloo.getRank() + 1) % gloo.getSize(), {}, {});
}

}  // namespace ucc_safe
