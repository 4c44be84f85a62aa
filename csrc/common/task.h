// Coroutines, so that a multi-step call reads as sequential code but never blocks.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace ucc_safe {

// A Task waits with `co_await until(condition)`, and calls another with `co_await other()`. The
// owner of the outermost Task runs it with step(), from one thread at a time. Destroying it cancels
// the nested ones too.
//
// GCC before 13 mishandles some temporaries inside a co_await expression, so pass arguments that
// have destructors as named variables.
class [[nodiscard]] Task {
 public:
  struct promise_type;  // NOLINT(readability-identifier-naming)
  using Handle = std::coroutine_handle<promise_type>;

  // The suspended innermost task, and the condition that it waits for.
  struct Suspension {
    std::coroutine_handle<> task;
    bool (*ready)(void*) = nullptr;
    void* condition = nullptr;
  };

  struct promise_type {
    struct ReturnToCaller : std::suspend_always {
      static std::coroutine_handle<> await_suspend(Handle self) noexcept {
        return self.promise().caller;
      }
    };

    Task get_return_object() {
      own_suspension.task = Handle::from_promise(*this);
      return Task(Handle::from_promise(*this));
    }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static ReturnToCaller final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { thrown = std::current_exception(); }

    Suspension own_suspension;
    Suspension* suspension = &own_suspension;  // the outermost task's
    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr thrown;
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) {
      handle_.destroy();
    }
  }

  explicit operator bool() const { return static_cast<bool>(handle_); }
  bool done() const { return handle_.done(); }

  // If the awaited condition holds, runs to the next wait and returns true. Rethrows what the task
  // throws.
  bool step() {
    const Suspension& suspension = handle_.promise().own_suspension;
    if (suspension.ready != nullptr && !suspension.ready(suspension.condition)) {
      return false;
    }
    suspension.task.resume();
    await_resume();
    return true;
  }

  static bool await_ready() noexcept { return false; }
  Handle await_suspend(Handle caller) noexcept {
    handle_.promise().caller = caller;
    handle_.promise().suspension = caller.promise().suspension;
    return handle_;
  }
  void await_resume() const {
    if (handle_.promise().thrown) {
      std::rethrow_exception(handle_.promise().thrown);
    }
  }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// Suspends even if the condition already holds. That keeps each step short, so that a long call
// delays neither other groups nor Ctrl-C.
template <typename Condition>
struct Until : std::suspend_always {
  explicit Until(Condition condition) : condition(condition) {}
  void await_suspend(Task::Handle self) {
    *self.promise().suspension = {self, [](void* at) { return (*static_cast<Condition*>(at))(); },
                                  &condition};
  }

  Condition condition;
};

template <typename Condition>
Until<Condition> until(Condition condition) {
  static_assert(std::is_trivially_destructible_v<Condition>, "capture by reference");
  return Until<Condition>(condition);
}

}  // namespace ucc_safe
