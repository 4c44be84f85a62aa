#include "python/stacks.h"

#include <Python.h>
#include <unistd.h>

#include "common/blocking_pool.h"
#include "common/bytes.h"
#include "common/text.h"
#include "tensors/interpreter.h"

namespace ucc_safe::python {
namespace {

constexpr Seconds kWaitForGil = 400ms;
constexpr std::size_t kMainFrames = 24;
constexpr std::size_t kOtherFrames = 6;
constexpr std::size_t kOtherThreads = 4;

std::atomic<void (*)(int)> printer{nullptr};
std::atomic<int> printer_signal{0};
std::atomic<int> printer_fd{-1};

// The frames of each thread that has some. faulthandler prints the oldest thread last.
std::vector<std::vector<std::string>> parse(const std::string& dump) {
  std::vector<std::vector<std::string>> threads(1);
  std::istringstream lines(dump);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("  File ")) {
      threads.back().push_back(trim(line));
    } else if (!threads.back().empty()) {
      threads.emplace_back();
    }
  }
  std::erase_if(threads, [](const auto& frames) { return frames.empty(); });
  std::ranges::reverse(threads);
  return threads;
}

std::string dump() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::vector<char> buffer(256 * kKiB);
  return std::string(dump_stacks(buffer));
}

struct GilIsHeld : std::exception {};

}  // namespace

void set_stack_printer(void (*handler)(int), int signal, int fd) {
  printer_signal = signal;
  printer_fd = fd;
  printer = handler;
}

std::string_view dump_stacks(std::span<char> buffer) {
  const int fd = printer_fd;
  if (printer == nullptr || Py_IsInitialized() == 0 || ftruncate(fd, 0) != 0 ||
      lseek(fd, 0, SEEK_SET) != 0) {
    return {};
  }
  printer.load()(printer_signal);
  // If the dump does not fit, keep its end, which has the main thread.
  const off_t start = std::max<off_t>(lseek(fd, 0, SEEK_CUR) - std::ssize(buffer), 0);
  return {buffer.data(), static_cast<std::size_t>(
                             std::max<ssize_t>(pread(fd, buffer.data(), buffer.size(), start), 0))};
}

std::string describe_stacks() {
  if (retired()) {
    return "(exiting)";
  }
  std::string stacks;
  std::vector<std::string> lines;
  try {
    Stopwatch waited;
    stacks = run_blocking(
        [] {
          const PyGILState_STATE gil = PyGILState_Ensure();
          std::string text = dump();
          PyGILState_Release(gil);
          return text;
        },
        [&] {
          if (waited.elapsed() > kWaitForGil) {
            throw GilIsHeld();
          }
        });
  } catch (const GilIsHeld&) {
    // Only native code keeps the GIL this long, and meanwhile no frame changes.
    stacks = dump();
    lines.emplace_back("(a native call is holding the GIL)");
  }
  const auto threads = parse(stacks);
  for (const auto& frames : window(std::span(threads), 0, 1 + kOtherThreads)) {
    const bool is_main = &frames == threads.data();
    if (!is_main) {
      lines.emplace_back("another thread:");
    }
    for (const std::string& frame :
         window(std::span(frames), 0, is_main ? kMainFrames : kOtherFrames)) {
      lines.push_back((is_main ? "" : "  ") + frame);
    }
  }
  return join(lines, "\n");
}

}  // namespace ucc_safe::python
