// The communicator for the messages from one rank to another.
#pragma once

#include <deque>

#include "common/process.h"
#include "device/gate.h"
#include "device/pending_work.h"

namespace ucc_safe {

class DeviceContext;

// NCCL runs a communicator's kernels in order, and a large send finishes only when it is received.
// So each direction between two ranks has its own communicator, and sends and recvs may be issued
// in any order. The sender is its rank 0.
class PairCommunicator : public std::enable_shared_from_this<PairCommunicator> {
 public:
  // `kind` is this end's, Send or Recv. The context owns the pair.
  PairCommunicator(DeviceContext& context, CallKind kind, int peer)
      : context_(context), kind_(kind), peer_(peer) {}

  // Runs `job` after earlier jobs, on a pool thread ("the pair's thread") with stream() current. An
  // error in it fails the group. Thread-safe, and never blocks.
  void post(std::function<void()> job);
  bool is_idle() const;
  // Counts, for the whole process, the pairs with running jobs and the deferred sends.
  static std::atomic<int>& pending_launches() { return per_process<std::atomic<int>>(); }

  // Call from a job. Blocks until the peer has called it too. Later calls do nothing.
  void connect();
  bool is_connected() const { return is_connected_; }
  // In a job, or once connected.
  c10::Stream stream() const { return *stream_; }

  // These need the connection and launch_mutex. launch() enqueues the message after the current
  // stream's work, and behind the gate if it has a `ticket`.
  Gate::Ticket issue_ticket() { return gate_->issue(); }
  void launch(const at::Tensor& bytes, const PendingWorkPtr& work, Gate::Ticket ticket = {});
  // For an abort. Thread-safe.
  void open_gate() const;

  std::mutex launch_mutex;
  std::atomic<bool> was_requested{false};  // the receiver asks to connect only once

 private:
  void run_jobs();
  void run(const std::function<void()>& job);

  DeviceContext& context_;
  const CallKind kind_;
  const int peer_;

  mutable std::mutex jobs_mutex_;
  std::deque<std::function<void()>> jobs_;
  bool is_running_ = false;

  // The pair's thread sets these before is_connected_.
  std::unique_ptr<PrivateStream> stream_;
  std::shared_ptr<VendorBackend> vendor_;
  std::unique_ptr<Gate> gate_;
  std::atomic<bool> is_connected_{false};
};

}  // namespace ucc_safe
