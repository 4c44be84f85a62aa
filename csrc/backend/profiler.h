// The end of a call's event in torch's profiler.
#pragma once

#include <functional>

namespace ucc_safe {

// A profile frees its events when it stops, and torch's `end` would still write to its own. The
// function returned looks first, which leaves only the instant in which the profile stops. Make it
// on the thread that began the event.
std::function<void()> outliving_its_profile(std::function<void()> end);

}  // namespace ucc_safe
