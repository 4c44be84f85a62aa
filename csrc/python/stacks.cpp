// The Python stacks of all threads, even from a signal handler.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <thread>

#include "common/bytes.h"
#include "common/log.h"
#include "common/text.h"
#include "python/internal.h"

namespace ucc_safe::python {
namespace {

constexpr Seconds kWaitForGil = 400ms;
constexpr std::size_t kMainFrames = 24;
constexpr std::size_t kOtherFrames = 6;
constexpr std::size_t kOtherThreads = 4;

// faulthandler's C signal handler, which is CPython's only public way to print stacks without the
// GIL and without allocating. The three values are set before it.
std::atomic<void (*)(int)> printer{nullptr};
int all_threads_signal = 0;  // the signals that faulthandler.register() has been given
int own_thread_signal = 0;
int dump_fd = -1;  // the memory file that it writes to

using Frames = std::vector<std::string>;

// The frames of each thread that has some. A dump has the main thread last.
std::vector<Frames> parse(const std::string& dump) {
  std::vector<Frames> threads(1);
  std::istringstream lines(dump);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("  File ") || line.starts_with("  (")) {
      threads.back().push_back(trim(line));
    } else if (!threads.back().empty()) {
      threads.emplace_back();
    }
  }
  std::erase_if(threads, [](const Frames& frames) { return frames.empty(); });
  std::ranges::reverse(threads);
  return threads;
}

bool clear_dump() {
  return printer != nullptr && Py_IsInitialized() != 0 && ftruncate(dump_fd, 0) == 0 &&
         lseek(dump_fd, 0, SEEK_SET) == 0;
}

// If the dump does not fit, keeps its end, which has the main thread.
std::string_view read_dump(std::span<char> buffer) {
  const off_t start = std::max<off_t>(lseek(dump_fd, 0, SEEK_CUR) - std::ssize(buffer), 0);
  return {buffer.data(), static_cast<std::size_t>(std::max<ssize_t>(
                             pread(dump_fd, buffer.data(), buffer.size(), start), 0))};
}

// Reading the frames of a running thread can crash, so a copy of the process reads them. It runs no
// fork handlers, and sends no SIGCHLD.
std::string dump_without_gil() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto child = clear_dump() ? static_cast<pid_t>(syscall(SYS_clone, 0, 0, 0, 0, 0)) : -1;
  if (child == 0) {
    for (const int fault : {SIGSEGV, SIGBUS, SIGABRT}) {
      std::ignore = std::signal(fault, _exit);
    }
    printer.load()(all_threads_signal);
    _exit(0);
  }
  if (child < 0) {
    return "";
  }
  for (Stopwatch waited; waitpid(child, nullptr, __WCLONE | WNOHANG) == 0;) {
    waited.elapsed() < kWaitForGil ? std::this_thread::sleep_for(1ms) : void(kill(child, SIGKILL));
  }
  std::vector<char> buffer(256 * kKiB);
  return std::string(read_dump(buffer));
}

std::string all_stacks() {
  return py::module_::import("ucc_safe._frames").attr("all_stacks")().cast<std::string>();
}

}  // namespace

// See _set_up_stack_dumps() in _exit_hooks.py.
void bind_stack_printer(py::module_& module) {
  // signal.getsignal() misses handlers that native code has set.
  module.def("is_signal_unused", [](int signal) {
    struct sigaction action{};
    return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
  });
  // conda-forge's Python has no os.memfd_create.
  module.def("create_memory_file", [](const char* name) {
    return check_system(memfd_create(name, MFD_CLOEXEC), "memfd_create");
  });
  module.def("take_stack_printer", [](int all_threads, int own_thread, int fd) {
    all_threads_signal = all_threads;
    own_thread_signal = own_thread;
    dump_fd = fd;
    printer = std::signal(all_threads, SIG_DFL);
    std::ignore = std::signal(own_thread, SIG_DFL);
  });
}

std::string_view dump_stacks(std::span<char> buffer) {
  if (!clear_dump()) {
    return {};
  }
  printer.load()(all_threads_signal);
  // That shows only the newest 100 threads.
  if (read_dump(buffer).find("Current thread") == std::string_view::npos &&
      PyGILState_GetThisThreadState() != nullptr) {
    write_all(dump_fd, "\nCurrent thread: ");
    printer.load()(own_thread_signal);
  }
  return read_dump(buffer);
}

std::string describe_stacks() {
  if (retired()) {
    return "(exiting)";
  }
  const auto dump = try_with_gil(all_stacks, kWaitForGil);
  std::vector<Frames> threads = parse(dump ? *dump : dump_without_gil());
  std::vector<std::string> lines;
  if (!dump) {
    lines.emplace_back("(a native call is holding the GIL)");
  }
  if (threads.empty()) {
    return join(lines, "\n");
  }
  std::ranges::copy(window(std::span(threads[0]), 0, kMainFrames), std::back_inserter(lines));
  // Many threads in one place are usually an idle pool, so the rarest stacks come first.
  std::map<Frames, int> counts;
  for (const Frames& frames : std::span(threads).subspan(1)) {
    ++counts[frames];
  }
  std::vector<std::pair<Frames, int>> others(counts.begin(), counts.end());
  std::ranges::stable_sort(others, {}, [](const auto& other) {
    return std::pair(other.first[0].find("/threading.py") != std::string::npos, other.second);
  });
  for (const auto& [frames, count] : window(std::span(others), 0, kOtherThreads)) {
    lines.push_back(count == 1 ? "another thread:" : cat(count, " other threads:"));
    for (const std::string& frame : window(std::span(frames), 0, kOtherFrames)) {
      lines.push_back("  " + frame);
    }
  }
  return join(lines, "\n");
}

}  // namespace ucc_safe::python
