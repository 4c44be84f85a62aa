// Hands device tensors to torch's NCCL or XCCL backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/flat_call.h"
#include "engines/gloo/checksummed_store.h"

namespace ucc_safe {

// One communicator. One thread at a time connects and launches; any may call the rest.
class VendorBackend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  VendorBackend(c10::intrusive_ptr<c10d::Backend> backend,
                c10::intrusive_ptr<ChecksummedStore> store)
      : backend_(std::move(backend)), store_(std::move(store)) {}

  const c10::intrusive_ptr<c10d::Backend>& torch_backend() const { return backend_; }

  // These two block, and throw if anything is wrong. The first checks a sum. The second is for
  // messages from rank 0 to rank 1.
  void connect_for_collectives(c10::Device device);
  void connect_for_messages(c10::Device device);

  // On the current stream. The first call of each kind may block while the library connects.
  void launch_collectives(std::span<FlatCall> calls);
  // On a stream of the library's own, behind the current one. The peers are the calls' roots.
  WorkPtr launch_messages(std::span<FlatCall> calls);

  // Throws if the communicator has failed. It may block.
  void check_health() const;
  bool has_ended() const { return has_ended_; }

  // Shuts it down if it is `healthy`, and otherwise aborts it. Either may block, even on the end of
  // another communicator, so each gets a thread. Only the first call counts.
  friend void end_in_background(const std::shared_ptr<VendorBackend>& vendor, c10::Device device,
                                bool healthy);

 private:
  WorkPtr launch_one(FlatCall& call);
  WorkPtr launch_together(std::span<FlatCall> calls);

  const c10::intrusive_ptr<c10d::Backend> backend_;
  const c10::intrusive_ptr<ChecksummedStore> store_;
  mutable std::mutex probe_mutex_;
  WorkPtr probe_;  // any Work reports the errors of its communicator
  std::atomic<bool> is_ending_{false};
  std::atomic<bool> has_ended_{false};
};

// Throws the error of the Work's communicator, if it has one.
bool has_finished(c10d::Work& work);

}  // namespace ucc_safe
