#include "engines/ucc/log_hook.h"

#include <atomic>
#include <cstdio>
#include <utility>

#include "common/error.h"
#include "common/log.h"
#include "common/text.h"

namespace ucc_safe::ucc {
namespace {

// From ucs_log_level_t and ucs_log_func_rc_t, which UCC copies.
constexpr int kFatal = 0;
constexpr int kError = 1;
constexpr int kDiagnostic = 3;
constexpr int kStop = 0;
constexpr int kContinue = 1;

thread_local Log* current_log = nullptr;
std::atomic<bool> ucx_is_shared{false};
std::atomic<bool> user_wants_log{false};

int on_line(const char* /*file*/, unsigned /*line*/, const char* /*function*/, int level,
            const void* /*component*/, const char* format, va_list arguments) noexcept {
  if (level == kFatal || (current_log == nullptr && ucx_is_shared)) {
    return kContinue;
  }
  std::array<char, 1024> line{};
  std::ignore = std::vsnprintf(line.data(), line.size(), format, arguments);
  if (current_log != nullptr && level == kError && current_log->first_error.empty()) {
    current_log->first_error = line.data();
  } else if (current_log != nullptr && level <= kDiagnostic) {
    current_log->last_warning = line.data();
  }
  log(user_wants_log ? Level::Warning : Level::Debug, cat("UCX: ", line.data()));
  return kStop;
}

}  // namespace

void hook_logs(PushLogHandler push_ucx, PushLogHandler push_ucc, bool shared_ucx) {
  ucx_is_shared = shared_ucx;
  for (const char* name : {"UCX_LOG_LEVEL", "UCC_LOG_LEVEL"}) {
    const std::string level = lower(environment(name));
    user_wants_log = user_wants_log || !(level.empty() || level == "fatal" || level == "error");
  }
  push_ucx(on_line);
  push_ucc(on_line);
}

void Log::check() const {
  if (!first_error.empty()) {
    throw EngineError(first_error);
  }
}

std::string Log::quote() const {
  const std::string& line = first_error.empty() ? last_warning : first_error;
  const bool lacks_descriptors = line.find("Too many open files") != std::string::npos;
  return line.empty() ? ""
                      : cat("; UCX said: ", line,
                            lacks_descriptors ? "; raise the limit with ulimit -n" : "");
}

LogScope::LogScope(Log& log) : outer_(std::exchange(current_log, &log)) {}

LogScope::~LogScope() { current_log = outer_; }

}  // namespace ucc_safe::ucc
