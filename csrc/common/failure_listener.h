// Tells the layers above that some group may have failed, on this rank or on another.
#pragma once

#include <atomic>

namespace ucc_safe {

// It is called on any thread, with locks held, so it must not block.
inline std::atomic<void (*)()> failure_listener{nullptr};

inline void notify_failure() {
  if (const auto listener = failure_listener.load()) {
    listener();
  }
}

}  // namespace ucc_safe
