// Reports fatal signals, then lets them kill the process.
#pragma once

#include <span>
#include <string_view>

namespace ucc_safe {

// Async-signal-safe. Writes the Python stacks of all threads into the buffer.
using StackDumper = std::string_view (*)(std::span<char> buffer);

// Installs the handlers once per process; later calls only switch reporting on or off.
void handle_crashes(bool enabled, StackDumper dump_stacks);

}  // namespace ucc_safe
