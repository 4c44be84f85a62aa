// Threads, forks and file descriptors, handled so as not to disturb the application.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

namespace ucc_safe {

std::string host_name();

// The state of a process's main thread as ps shows it, such as 'S' for asleep, or 0 if unknown.
char process_state(int pid);
bool has_exited(int pid);

// Starts a named thread with asynchronous signals blocked, so that the application's threads get
// them.
std::thread start_thread(const char* name, std::function<void()> body);

// Incremented in the child of every fork. There our threads are gone, and any lock may be held.
unsigned fork_generation();

// Tells whether the process has forked since this object was made, and this is the child.
class ForkGuard {
 public:
  bool forked() const { return generation_ != fork_generation(); }

 private:
  unsigned generation_ = fork_generation();
};

// A singleton that is never destroyed. A forked child gets a new one.
template <typename T>
T& per_process() {
  struct Instance {
    ForkGuard fork_guard;
    T value;
  };
  static std::atomic<Instance*> current{nullptr};
  Instance* seen = current.load(std::memory_order_acquire);
  if (seen == nullptr || seen->fork_guard.forked()) {
    auto fresh = std::make_unique<Instance>();
    if (current.compare_exchange_strong(seen, fresh.get())) {
      seen = fresh.release();
    }
  }
  return seen->value;
}

// Keeps `object` until the process ends, because destroying it would be unsafe or could block.
void leak(std::shared_ptr<void> object);

// Owns a file descriptor, and closes it in every forked child. Otherwise a DataLoader worker would
// keep our sockets open, and peers would not see its parent die.
class UniqueFd {
 public:
  UniqueFd() = default;
  // `open` returns a new descriptor, or -1 with errno set. No fork happens while it runs.
  explicit UniqueFd(const std::function<int()>& open);
  UniqueFd(UniqueFd&& other) noexcept { *this = std::move(other); }
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(fork_guard_, other.fork_guard_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  ForkGuard fork_guard_;
};

}  // namespace ucc_safe
