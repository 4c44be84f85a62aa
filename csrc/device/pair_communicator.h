// The communicator for the messages from one rank to another.
#pragma once

#include <deque>

#include "common/process.h"
#include "device/gate.h"
#include "device/streams.h"
#include "device/vendor_backend.h"

namespace ucc_safe {

// NCCL runs the kernels of a communicator one after another, and a large send ends only when it is
// received. So each direction of a pair has its own, and sends and recvs can come in any order. The
// sender is its rank 0.
class PairCommunicator : public std::enable_shared_from_this<PairCommunicator> {
 public:
  // What exists once it is connected.
  struct Connection {
    std::shared_ptr<VendorBackend> vendor;
    Gate gate;
  };

  // Runs `job` after the earlier ones, on a thread that lives while there are any. It is for what
  // cannot be done when the call is made. Any thread may call, and it never blocks.
  void post(std::function<void()> job);
  bool is_idle() const;
  // In this process: the jobs that are running, and the deferred sends that will need one.
  static std::atomic<int>& launches_due() { return per_process<std::atomic<int>>(); }

  // Null until it is set, by a job. Any thread may ask.
  Connection* connection() { return is_connected_ ? connection_.get() : nullptr; }
  void set_connection(std::shared_ptr<VendorBackend> vendor, Gate gate);

  std::optional<PrivateStream> stream;     // the first job sets it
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
