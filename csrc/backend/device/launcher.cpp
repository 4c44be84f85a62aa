#include "backend/device/launcher.h"

#include "backend/device/device_message.h"
#include "core/doorbell.h"

namespace ucc_safe {

Launcher& Launcher::of(c10::Device device) {
  struct Registry {
    std::mutex mutex;
    std::unordered_map<c10::Device, Launcher> launchers;
  };
  auto& registry = per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  return registry.launchers.try_emplace(device, device).first->second;
}

void Launcher::add_collective(Attendant::Job take_turn, const void* lane) {
  const std::scoped_lock lock(mutex_);
  ++collectives_;
  attendant_.post(
      [this, take_turn = std::move(take_turn)] {
        if (!take_turn()) {
          return false;
        }
        const std::scoped_lock lock(mutex_);
        --collectives_;
        return true;
      },
      lane);
}

bool Launcher::reserve(std::shared_ptr<DeviceMessage> message, const void* lane) {
  const std::scoped_lock lock(mutex_);
  if (collectives_ > 0 || (has_reservations_ && lane != lane_of_batch_)) {
    return false;
  }
  batch_.push_back(std::move(message));
  lane_of_batch_ = lane;
  if (!has_reservations_.exchange(true)) {
    attendant_.post([this] { return launch_batch(); }, this);
  }
  return true;
}

bool Launcher::launch_batch() {
  std::unique_lock lock(mutex_);
  if (!std::ranges::all_of(batch_, &DeviceMessage::is_decided)) {
    return false;
  }
  auto batch = std::exchange(batch_, {});
  has_reservations_ = false;
  lock.unlock();
  DeviceMessage::launch(std::move(batch));
  Doorbell::own().ring();
  return true;
}

}  // namespace ucc_safe
