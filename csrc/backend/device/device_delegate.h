// Hands device tensors to torch's NCCL or XCCL backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/device/flat_call.h"
#include "engines/delegate/sealed_store.h"

namespace ucc_safe {

// Work is ordered on the current stream. One thread at a time launches; any may abort.
class DeviceDelegate {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  DeviceDelegate(std::string name, c10::intrusive_ptr<c10d::Backend> backend,
                 c10::intrusive_ptr<SealedStore> store);

  const std::string& name() const { return name_; }

  // Connects and checks a sum. It blocks, and throws if anything is wrong.
  void try_out(c10::Device device);
  // Once all members are connected.
  void release_store() { store_->close(); }

  // May block while the delegate connects. The result, which may be null, knows of later errors.
  WorkPtr launch(const Step& step);
  // Launches sends and recvs as one.
  WorkPtr exchange(const Steps& messages);

  // These may block.
  void abort();
  void shut_down();

 private:
  WorkPtr hand_over(FlatCall& call);

  const std::string name_;
  const c10::intrusive_ptr<c10d::Backend> backend_;
  const c10::intrusive_ptr<SealedStore> store_;
};

}  // namespace ucc_safe
