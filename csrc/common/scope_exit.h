#pragma once

#include <utility>

namespace ucc_safe {

// Calls a function when its scope ends.
template <typename Function>
class ScopeExit {
 public:
  explicit ScopeExit(Function function) : function_(std::move(function)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { function_(); }  // NOLINT(bugprone-exception-escape): the process must end then

 private:
  Function function_;
};

}  // namespace ucc_safe
