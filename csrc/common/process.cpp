#include "common/process.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <mutex>
#include <vector>

#include "common/scope_exit.h"

namespace ucc_safe {
namespace {

class Registry {
 public:
  static Registry& get() {
    static auto* registry = new Registry;
    return *registry;
  }

  std::atomic<unsigned> generation{0};
  std::mutex mutex;  // guards what follows, and is held across a fork
  std::vector<int> descriptors;
  std::vector<std::shared_ptr<void>> leaked;

 private:
  Registry() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().enter_child(); });
  }

  void enter_child() {
    ++generation;
    for (const int fd : descriptors) {
      close(fd);
    }
    descriptors.clear();
    mutex.unlock();
  }
};

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

char process_state(int pid) {
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
  const std::size_t end_of_name = status.rfind(") ");
  return end_of_name == std::string::npos ? '\0' : status[end_of_name + 2];
}

bool has_exited(int pid) {
  return (kill(pid, 0) != 0 && errno == ESRCH) || process_state(pid) == 'Z';
}

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int synchronous : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS}) {
    sigdelset(&blocked, synchronous);
  }
  sigset_t previous;
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);  // the new thread inherits the mask
  const ScopeExit unblock([&] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), std::string("cannot start the thread ") + name);
  }
}

unsigned fork_generation() { return Registry::get().generation.load(std::memory_order_relaxed); }

void leak(std::shared_ptr<void> object) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  registry.leaked.push_back(std::move(object));
}

UniqueFd::UniqueFd(const std::function<int()>& open) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  fd_ = open();
  if (fd_ >= 0) {
    registry.descriptors.push_back(fd_);
  }
}

UniqueFd::~UniqueFd() {
  if (fd_ >= 0 && !fork_guard_.forked()) {
    const int pending_error = errno;
    Registry& registry = Registry::get();
    const std::scoped_lock lock(registry.mutex);
    std::erase(registry.descriptors, fd_);
    close(fd_);
    errno = pending_error;
  }
}

}  // namespace ucc_safe
