// A group's streams, engines and communicators on the one device that this rank uses it with.
#pragma once

#include <unordered_set>

#include "device/engine_selection.h"
#include "device/pair_communicator.h"

namespace ucc_safe {

// As UCC_SAFE_KEEP_GPU=1, for groups that have yet to use a GPU. All ranks must call it.
void keep_gpu_from_now_on();

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using VendorOptions = c10::intrusive_ptr<c10d::Backend::Options>;  // NCCL's, or null

// Thread-safe unless a method says otherwise. Call without the GIL.
class DeviceContext : public std::enable_shared_from_this<DeviceContext> {
 public:
  // The state for launching collectives. A thread holds `mutex` from before it submits the check
  // until it has launched, so that kernels are in the same order as their checks.
  struct LaunchState {
    explicit LaunchState(bool has_gates) : gate(has_gates) {}

    std::mutex mutex;
    std::atomic<std::thread::id> owner;
    Gate gate;
    std::unordered_set<std::uint64_t> algorithms_seen;
    std::shared_ptr<const Event> last_end;
  };

  // Does not communicate.
  DeviceContext(std::shared_ptr<Group> group, c10::Device device, const StorePtr& store,
                VendorOptions options);

  Group& group() const { return *group_; }
  const std::shared_ptr<Group>& shared_group() const { return group_; }
  const GroupInfo& group_info() const { return group_->group_info(); }
  c10::Device device() const { return device_; }
  std::shared_ptr<Store> store() const;
  bool keeps_gpu() const { return keeps_gpu_; }
  bool has_gates() const { return has_gates_; }
  c10::Stream stream() const { return stream_; }  // for async collectives
  c10::Stream barrier_stream() const { return barrier_stream_; }

  EngineSelection& engines() { return engines_; }
  LaunchState& launch_state() { return launch_state_; }
  PendingQueue& pending() { return pending_; }
  // `kind` is this end's, Send or Recv.
  PairCommunicator& pair(CallKind kind, int peer);
  // Creates a backend without connecting it. Both ends of a pair pass the same `ranks`, sender
  // first.
  std::shared_ptr<VendorBackend> make_vendor(const std::vector<int>& ranks, bool is_pair);

  // Ctrl-C aborts the group in both. run() submits the call, waits for it, and throws its failure.
  void run(const CallPtr& call);
  void wait_until(const std::function<bool()>& done);
  // Fails the group with a device error, or with the lost rank that caused it. Returns the cause.
  Failure fail(const std::exception& error);
  // Runs `body`. Once the watchdog has stopped the device, every call to the device fails, and this
  // throws the reason for the stop instead.
  template <typename Body>
  auto with_stop_reason(Body body) {
    try {
      return body();
    } catch (const c10::Error&) {
      if (const auto failure = pending_.failure()) {
        throw Error(*failure);
      }
      throw;
    }
  }

  // Waits for launched calls, and closes the communicators. Call it after Group::begin_close() and
  // before Group::close(), after which a lost rank would go unnoticed.
  void close(const CancelCheck& cancel_check);

  // For the DeviceWatchdog. poll() calls the device, and so may block.
  void poll();
  std::optional<Failure> find_failure();
  // True if it is closing, with only calls that never started and that nothing depends on.
  bool is_abandoned() const {
    return is_closed_ && !has_untracked_kernels && has_only_unneeded_messages();
  }
  bool may_have_kernels() const { return !pending_.empty() || has_untracked_kernels; }
  void end_communicators(bool healthy);
  bool communicators_have_ended() const;
  void open_gates();

  std::atomic<bool> has_failed{false};             // also if it lost a rank; set by the watchdog
  std::atomic<bool> has_untracked_kernels{false};  // from a graph or a borrowed communicator
  std::atomic<bool> is_watched{false};
  std::atomic<int> deferred_messages{0};       // those that may still be launched
  std::atomic<std::uint64_t> last_awaited{0};  // a stream waits for the collectives up to this one

 private:
  bool has_only_unneeded_messages() const;
  void drain(const CancelCheck& cancel_check);

  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  const VendorOptions options_;
  const bool keeps_gpu_;
  const PrivateStream stream_;
  const PrivateStream barrier_stream_;
  const bool has_gates_;
  std::atomic<bool> is_closed_{false};
  std::optional<Stopwatch> since_failure_;  // used only by the watchdog's thread

  mutable std::mutex mutex_;
  std::shared_ptr<Store> store_;  // null once the communicators are ending
  std::vector<std::shared_ptr<VendorBackend>> vendors_;
  std::map<std::pair<CallKind, int>, std::shared_ptr<PairCommunicator>> pairs_;
  std::string device_error_;

  LaunchState launch_state_;
  PendingQueue pending_;
  EngineSelection engines_;
};

using ContextPtr = std::shared_ptr<DeviceContext>;

// Does nothing if the call is still running.
void raise_if_failed(const Call& call);

}  // namespace ucc_safe
