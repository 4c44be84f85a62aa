// Reports fatal signals, and lets the process die of them.
#pragma once

#include <span>
#include <string_view>

namespace ucc_safe {

// Async-signal-safe. Writes the Python stacks of all threads into the buffer.
using StackDumper = std::string_view (*)(std::span<char> buffer);

// Installs the handlers once a process; later calls only switch them on or off.
void handle_crashes(bool enabled, StackDumper dump_stacks);

}  // namespace ucc_safe
