// Listens to the logs of UCC and UCX, which are often the only trace of an error.
#pragma once

#include <cstdarg>
#include <string>

namespace ucc_safe::ucc {

// UCC's handlers and UCX's have this one shape; UCC installs no header for it.
using LogHandler = int (*)(const char* file, unsigned line, const char* function, int level,
                           const void* component, const char* format, va_list arguments);
using PushLogHandler = void (*)(LogHandler);

// Keeps their lines off stdout. With `shared_ucx`, lines that are not about our calls go their
// usual way, since they are someone else's.
void hook_logs(PushLogHandler push_ucx, PushLogHandler push_ucc, bool shared_ucx);

// What was logged during the calls made for one context.
struct Log {
  std::string first_error;
  std::string last_remark;  // the latest warning

  // Throws EngineError if an error was logged.
  void check() const;
  std::string quote() const;  // "; UCX said: ...", or nothing
};

// While it lives, lines from this thread count against `log`.
class LogScope {
 public:
  explicit LogScope(Log& log);
  LogScope(const LogScope&) = delete;
  LogScope& operator=(const LogScope&) = delete;
  ~LogScope();

 private:
  Log* outer_;
};

}  // namespace ucc_safe::ucc
