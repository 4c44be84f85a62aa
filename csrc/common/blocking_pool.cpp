#include "common/blocking_pool.h"

#include <condition_variable>
#include <mutex>

namespace ucc_safe {

struct Errands::Desk {
  // Empty once the thread is dismissed.
  std::function<void()> take() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return next || dismissed; });
    return std::exchange(next, nullptr);
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::function<void()> next;
  bool dismissed = false;
};

Errands::~Errands() {
  if (desk_) {
    dismiss();
    thread_.join();
  }
}

void Errands::hand_over(std::function<void()> errand) {
  if (!desk_) {
    auto desk = std::make_shared<Desk>();
    thread_ = start_thread("ucc_safe:errand", [desk] {
      while (const auto next = desk->take()) {
        next();
      }
    });
    desk_ = std::move(desk);
  }
  {
    const std::scoped_lock lock(desk_->mutex);
    desk_->next = std::move(errand);
  }
  desk_->changed.notify_one();
}

void Errands::dismiss() {
  const std::shared_ptr<Desk> desk = std::move(desk_);
  const std::scoped_lock lock(desk->mutex);
  desk->dismissed = true;
  desk->changed.notify_one();
}

}  // namespace ucc_safe
