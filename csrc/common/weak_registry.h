// Tracks the live objects of one type without keeping them alive. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace ucc_safe {

template <typename T>
class WeakRegistry {
 public:
  void add(const std::shared_ptr<T>& object) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& entry) { return entry.expired(); });
    entries_.insert(entries_.begin(), object);
  }

  std::vector<std::shared_ptr<T>> newest_first() const {
    std::vector<std::shared_ptr<T>> alive;
    const std::scoped_lock lock(mutex_);
    for (const auto& entry : entries_) {
      if (auto object = entry.lock()) {
        alive.push_back(std::move(object));
      }
    }
    return alive;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<T>> entries_;
};

}  // namespace ucc_safe
