// Captures the logs of UCC and UCX, which are often the only sign of an error.
#pragma once

#include <cstdarg>
#include <string>

namespace ucc_safe::ucc {

// UCC and UCX use the same handler signature. UCC installs no header for it.
using LogHandler = int (*)(const char* file, unsigned line, const char* function, int level,
                           const void* component, const char* format, va_list arguments);
using PushLogHandler = void (*)(LogHandler);

// Keeps their logs off stdout. With `shared_ucx`, lines logged outside our calls belong to another
// user of UCX, and are passed on to the next handler.
void hook_logs(PushLogHandler push_ucx, PushLogHandler push_ucc, bool shared_ucx);

// What was logged during the calls made for one context.
struct Log {
  std::string first_error;
  std::string last_warning;

  // Throws EngineError if an error was logged.
  void check() const;
  std::string quote() const;  // "; UCX said: ...", or nothing
};

// Records the lines from this thread in `log`, for one scope.
class LogScope {
 public:
  explicit LogScope(Log& log);
  LogScope(const LogScope&) = delete;
  LogScope& operator=(const LogScope&) = delete;
  ~LogScope();

 private:
  Log* outer_;
};

// A log of one scope.
struct ScopedLog : Log {
  LogScope scope{*this};
};

}  // namespace ucc_safe::ucc
