// The end of a call's event in torch's profiler.
#pragma once

#include <functional>

namespace ucc_safe {

// A profile frees its events when it stops, and torch's `end` would still write to its own. The
// function returned is safe to call at any time, once. Make it on the thread that began the event.
std::function<void()> outliving_its_profile(std::function<void()> end);

}  // namespace ucc_safe
