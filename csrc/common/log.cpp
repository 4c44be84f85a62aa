#include "common/log.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "common/text.h"

namespace ucc_safe {
namespace {

std::atomic<Level> threshold{Level::Warning};
std::atomic<int> own_rank{0};

}  // namespace

void configure_log(Level level, int rank) {
  threshold = level;
  own_rank = rank;
}

void log(Level level, std::string_view message) {
  static constexpr std::array kNames{"error", "warning", "info", "debug"};
  if (level <= threshold) {
    // One write, so that ranks which share a terminal do not interleave.
    write_all(STDERR_FILENO,
              cat("[ucc_safe rank ", own_rank.load(), "] ",
                  kNames.at(static_cast<std::size_t>(level)), ": ", printable(message), "\n"));
  }
}

void write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(fd, text.data(), text.size());
    if (written > 0) {
      text.remove_prefix(written);
    } else if (written == 0 || errno != EINTR) {
      return;
    }
  }
}

}  // namespace ucc_safe
