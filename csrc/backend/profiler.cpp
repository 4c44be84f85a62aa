#include "backend/profiler.h"

#include <c10/util/ThreadLocalDebugInfo.h>

#include "backend/compat.h"

namespace ucc_safe {
namespace {

using c10::ThreadLocalDebugInfo;
using torch::profiler::impl::ProfilerStateBase;

// Nothing public tells whether a given profile still records.
struct Recording : ProfilerStateBase {
  static bool has_stopped(const ProfilerStateBase& profile) {
    return profile.*(&Recording::handle_) == 0;
  }
};

}  // namespace

std::function<void()> outliving_its_profile(std::function<void()> end) {
  if (!end) {
    return nullptr;
  }
  if (all_threads_are_profiled()) {
    end();  // such a profile cannot be held on to
    return nullptr;
  }
  const auto* profile = dynamic_cast<const ProfilerStateBase*>(
      ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
  return [end = std::move(end), profile, owner = ThreadLocalDebugInfo::current()]() mutable {
    if (profile == nullptr || !Recording::has_stopped(*profile)) {
      end();
      return;
    }
    // Dropping the event ends it too, but harmlessly while the thread has no profile.
    auto info = ThreadLocalDebugInfo::current();
    ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
    end = nullptr;
    ThreadLocalDebugInfo::_forceCurrentDebugInfo(std::move(info));
  };
}

}  // namespace ucc_safe
