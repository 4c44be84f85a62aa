// The communicator for the messages from one rank to another.
#pragma once

#include <deque>

#include "common/process.h"
#include "device/gate.h"
#include "device/streams.h"
#include "device/vendor_backend.h"

namespace ucc_safe {

// NCCL runs a communicator's kernels in order, and a large send finishes only when it is received.
// So each direction between two ranks has its own communicator, and sends and recvs may be issued
// in any order. The sender is its rank 0.
class PairCommunicator : public std::enable_shared_from_this<PairCommunicator> {
 public:
  // What exists once it is connected.
  struct Connection {
    std::shared_ptr<VendorBackend> vendor;
    Gate gate;
  };

  // Runs `job` after earlier jobs, on a pool thread ("the pair's thread"). It is for work that
  // cannot be done when the call is issued. Thread-safe, and never blocks.
  void post(std::function<void()> job);
  bool is_idle() const;
  // Counts, for the whole process, the pairs with running jobs and the deferred sends.
  static std::atomic<int>& pending_launches() { return per_process<std::atomic<int>>(); }

  // Null until a job sets it. Thread-safe.
  Connection* connection() { return is_connected_ ? connection_.get() : nullptr; }
  void set_connection(std::shared_ptr<VendorBackend> vendor, Gate gate);

  std::unique_ptr<PrivateStream> stream;   // the first job sets it
  std::mutex launch_mutex;                 // for the connection's vendor and tickets
  std::atomic<bool> was_requested{false};  // the receiver asks to connect only once

 private:
  void run_jobs();

  mutable std::mutex jobs_mutex_;
  std::deque<std::function<void()>> jobs_;
  bool is_running_ = false;

  std::unique_ptr<Connection> connection_;
  std::atomic<bool> is_connected_{false};
};

}  // namespace ucc_safe
