// What a group has for the one device on which this rank uses it.
#pragma once

#include <unordered_set>

#include "device/engine_selection.h"
#include "device/pair_communicator.h"
#include "device/pending_work.h"

namespace ucc_safe {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using VendorOptions = c10::intrusive_ptr<c10d::Backend::Options>;  // NCCL's, or null

// Any thread may call, without the GIL, unless a member says otherwise.
class DeviceContext {
 public:
  // What a thread needs to launch a collective. It holds `mutex` from before it submits the check
  // until the launch is over, so that kernels are in the order of their checks.
  struct LaunchState {
    explicit LaunchState(bool has_gates) : gate(has_gates) {}

    std::mutex mutex;
    std::atomic<std::thread::id> owner;
    Gate gate;
    std::unordered_set<std::uint64_t> kinds_seen;
    std::shared_ptr<const Event> last_end;
  };

  // Involves no other rank.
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
  // The two ends of a pair call it with the same `ranks`, the sender first. It is not connected.
  std::shared_ptr<VendorBackend> make_vendor(const std::vector<int>& ranks, bool is_pair);

  // These raise ValueError.
  void check_may_stage(CallKind call) const;
  void check_may_capture(CallKind call) const;

  // Ctrl-C aborts the group.
  void wait_until(const std::function<bool()>& done);
  // Fails the group with an error of the device, or with the loss behind it, which it returns.
  Failure fail(const std::exception& error);
  // Once the watchdog has stopped the device, all calls to it fail. This raises the reason instead.
  template <typename Body>
  auto explain(Body body) {
    try {
      return body();
    } catch (const c10::Error&) {
      if (const auto failure = pending_.failure()) {
        throw Error(*failure);
      }
      throw;
    }
  }

  // Lets launched calls finish, and ends the communicators. It comes before the group's own close,
  // after which nobody would notice a lost rank.
  void close(const CancelCheck& cancel_check);

  // For the DeviceWatchdog. poll() calls the device, and so may block.
  void poll();
  std::optional<Failure> find_failure();
  // It is being closed, and nothing depends on its calls, none of which has started.
  bool is_abandoned() const { return is_abandoned_; }
  bool may_have_kernels() const { return !pending_.empty() || has_unseen_kernels; }
  void end_communicators(bool healthy);
  bool communicators_have_ended() const;
  void open_gates();

  std::atomic<bool> has_failed{false};          // or has lost a rank, as the watchdog last saw it
  std::atomic<bool> has_unseen_kernels{false};  // of a graph, or of a borrowed communicator
  std::atomic<bool> is_watched{false};
  std::atomic<int> deferred_messages{0};  // that may yet be launched
  std::atomic<std::uint64_t> vendor_calls{0};
  std::atomic<std::uint64_t> ucc_calls{0};

 private:
  EngineSelection::Vendor make_group_vendor();
  void drain(const CancelCheck& cancel_check);

  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  const VendorOptions options_;
  const bool keeps_gpu_;
  const c10::Stream stream_;
  const PrivateStream barrier_stream_;
  const bool has_gates_;
  std::atomic<bool> is_abandoned_{false};
  std::atomic<bool> is_closed_{false};
  std::optional<Stopwatch> since_failure_;  // for the watchdog's thread

  mutable std::mutex mutex_;
  std::shared_ptr<Store> store_;  // null once the communicators are ending
  std::vector<std::shared_ptr<VendorBackend>> vendors_;
  std::map<std::pair<CallKind, int>, std::shared_ptr<PairCommunicator>> pairs_;
  std::string device_error_;

  LaunchState launch_state_;
  PendingQueue pending_;
  EngineSelection engines_;
};

}  // namespace ucc_safe
