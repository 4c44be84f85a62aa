// The order in which one device's calls are handed to delegates.
#pragma once

#include <memory>
#include <vector>

#include "backend/device/attendant.h"

namespace ucc_safe {

class DeviceMessage;

// Kernels that two ranks launch in different orders can deadlock. Collectives are launched in the
// order in which they were made. A message has no such order, since its recv may be made long
// before its send. It is launched only if both ends reserve a place at a moment when no collective
// is waiting, and no collective is compared while a reservation is open. Once all reservations are
// decided, their messages go in the order of their stamps, which all ranks share. Any thread may
// call.
class Launcher {
 public:
  static Launcher& of(c10::Device device);
  explicit Launcher(c10::Device device) : attendant_(Attendant::launcher(device)) {}

  // `take_turn` is polled, once the earlier calls of other lanes are over, until it returns true.
  void add_collective(Attendant::Job take_turn, const void* lane);
  bool has_reservations() const { return has_reservations_; }

  // Returns false if the message must go another way.
  bool reserve(std::shared_ptr<DeviceMessage> message, const void* lane);

 private:
  bool launch_batch();

  std::atomic<bool> has_reservations_{false};

  std::mutex mutex_;
  int collectives_ = 0;
  std::vector<std::shared_ptr<DeviceMessage>> batch_;
  const void* lane_of_batch_ = nullptr;

  Attendant& attendant_;
};

}  // namespace ucc_safe
