// The engine that hands device tensors to torch's NCCL or XCCL backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/plan.h"
#include "engines/delegate/sealed_store.h"

namespace ucc_safe {

// The delegate sees only flat tensors, and only bytes unless it reduces them. Work is ordered on
// the current stream. One thread at a time launches; any may abort.
class DeviceDelegate {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  DeviceDelegate(std::string name, c10::intrusive_ptr<c10d::Backend> backend,
                 c10::intrusive_ptr<SealedStore> store);

  // Whether it has this collective, dtype and operator. That follows from agreed facts alone.
  static bool serves(const Step& step);

  const std::string& name() const { return name_; }

  // Connects and checks a sum. It blocks, and throws if anything is wrong.
  void try_out(c10::Device device);
  // Once all members are connected.
  void release_store() { store_->close(); }

  // May block while the delegate connects. The result, which may be null, knows of later errors.
  WorkPtr launch(const Step& step);
  // Launches sends and recvs as one.
  void exchange(const Steps& messages);

  // These may block.
  void abort();
  void shut_down();

 private:
  class Buffers;

  WorkPtr reduce(const Step& step, Buffers& buffers);
  WorkPtr reduce_scatter(const Step& step, Buffers& buffers);
  WorkPtr broadcast(const Step& step, Buffers& buffers);
  WorkPtr all_gather(const Step& step, Buffers& buffers);
  WorkPtr all_to_all(const Step& step, Buffers& buffers);

  const std::string name_;
  const c10::intrusive_ptr<c10d::Backend> backend_;
  const c10::intrusive_ptr<SealedStore> store_;
};

}  // namespace ucc_safe
