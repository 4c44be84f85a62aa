// Wraps torch's NCCL or XCCL backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/flat_call.h"
#include "engines/gloo/checksummed_store.h"

namespace ucc_safe {

// One communicator. Only one thread at a time may connect or launch; the rest is thread-safe.
class VendorBackend : public std::enable_shared_from_this<VendorBackend> {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  VendorBackend(c10::intrusive_ptr<c10d::Backend> backend,
                c10::intrusive_ptr<ChecksummedStore> store, c10::Device device)
      : backend_(std::move(backend)), store_(std::move(store)), device_(device) {}

  const c10::intrusive_ptr<c10d::Backend>& torch_backend() const { return backend_; }

  // These two block, and throw on any failure. The first runs a test allreduce. The second sets up
  // messages from rank 0 to rank 1.
  void connect_for_collectives();
  void connect_for_messages();

  // On the current stream. The first call of each kind may block while the library connects.
  void launch_collectives(std::span<FlatCall> calls);
  // On the library's own stream, after the current stream's work. Each call's `root` is its peer.
  WorkPtr launch_together(std::span<FlatCall> calls);
  // Likewise, on the communicator of a pair: rank 0 sends the bytes, and rank 1 receives them.
  WorkPtr launch_message(const at::Tensor& bytes);

  // Throws if the communicator has failed. It may block.
  void check_health() const;
  bool has_ended() const { return has_ended_; }

  // Shuts the communicator down if it is `healthy`, and otherwise aborts it. Either may block, even
  // on another communicator's teardown, so each runs on its own pool thread. Later calls do
  // nothing.
  void end_in_background(bool healthy);

 private:
  WorkPtr launch_one(FlatCall& call);

  const c10::intrusive_ptr<c10d::Backend> backend_;
  const c10::intrusive_ptr<ChecksummedStore> store_;
  const c10::Device device_;

  // Up to torch 2.15, any Work reports the errors of its communicator. From 2.16, only the watchdog
  // that we turn off looks for them, so we ask NCCL.
  mutable std::mutex health_mutex_;
  WorkPtr test_work_;
  std::atomic<std::uintptr_t> communicator_{0};  // the ncclComm_t, or 0 if Works suffice

  std::atomic<bool> is_ending_{false};
  std::atomic<bool> has_ended_{false};
};

// Throws the error of the Work's communicator, if it has one.
bool has_finished(c10d::Work& work);

}  // namespace ucc_safe
