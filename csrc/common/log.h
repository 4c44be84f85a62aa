// Logging to stderr. Thread-safe.
#pragma once

#include <cstdint>
#include <string_view>

namespace ucc_safe {

enum class Level : std::uint8_t {
  Error,    // the process, or its GPU, cannot go on
  Warning,  // the job goes on, but slower or later than it should
  Info,     // decisions: the network, each group's engines
  Debug,    // the logs of UCC and UCX
};

void configure_log(Level level, int rank);
void log(Level level, std::string_view message);

// Async-signal-safe. Ignores errors.
void write_all(int fd, std::string_view text);

}  // namespace ucc_safe
