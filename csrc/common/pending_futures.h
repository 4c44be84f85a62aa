// Keeps the collectives that callbacks make in the same order on all ranks.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "common/clock.h"
#include "common/error.h"

namespace ucc_safe {

// The collectives of one group that have a future whose callbacks have not all returned.
// Thread-safe.
class PendingFutures {
 public:
  // Exists while a thread completes the future of `call`, and so runs its callbacks. For a message,
  // `call` is 0.
  class CallbackScope {
   public:
    CallbackScope(PendingFutures& futures, std::uint64_t call, int depth);
    CallbackScope(const CallbackScope&) = delete;
    CallbackScope& operator=(const CallbackScope&) = delete;
    ~CallbackScope();

   private:
    friend class PendingFutures;

    PendingFutures& futures_;
    const std::uint64_t call_;
    const int depth_;
    const CallbackScope* const outer_;
  };

  // `group` is the same on all ranks.
  static std::shared_ptr<PendingFutures> make(std::uint64_t group);

  // Identifies, across ranks, the future whose callback this thread is running. 0 for none.
  static std::uint32_t current();
  // Whether that future, of any group, has callbacks of at least `depth` that have yet to return.
  static bool is_pending(std::uint32_t future, int depth);
  // 0 outside callbacks, and one more than its call's depth inside one.
  static int depth();
  // In a callback that has overtaken an earlier one of its group, waits until that has returned.
  // Returns false if `limit` passes first.
  static bool await_turn(Seconds limit, const CancelCheck& cancel_check);

  void add(std::uint64_t call, int depth);
  bool empty() const { return size_.load(std::memory_order_relaxed) == 0; }
  bool has_before(std::uint64_t call) const;
  // Makes has_before() overlook the futures before `call`, whose callbacks seem to be blocked.
  void ignore_before(std::uint64_t call) { ignored_before_ = call; }

  // How many collectives callbacks have made on this group.
  std::atomic<std::uint64_t> callback_calls{0};

 private:
  std::uint32_t id_of(std::uint64_t call) const;

  std::uint64_t group_ = 0;
  std::atomic<std::size_t> size_{0};
  std::atomic<std::uint64_t> ignored_before_{0};
  mutable std::mutex mutex_;
  std::map<std::uint64_t, int> depths_;  // by call
};

}  // namespace ucc_safe
