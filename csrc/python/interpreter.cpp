// Errors, signals, the GIL and torch's other backends, as tensors/interpreter.h declares them.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include "common/blocking_pool.h"
#include "common/process.h"
#include "common/weak_registry.h"
#include "engines/gloo/gloo_engine.h"
#include "python/internal.h"

namespace ucc_safe::python {
namespace {

std::atomic<bool> has_retired{false};
// Never released, since nothing can be imported while Python shuts down.
py::handle error_from_native;

// Unlike pybind11's exception, torch's can be raised more than once, as a future's error is.
struct Raised : python_error {};

std::exception_ptr take_python_error() {
  Raised error;
  error.persist();
  return std::make_exception_ptr(error);
}

py::object new_error(const Failure& failure) {
  return error_from_native(error_name(failure.kind), py::bytes(printable(failure.message)),
                           failure.ranks);
}

// The threads in try_with_gil(). Python would end them in the middle of our code if it shut down.
struct GilUsers {
  std::atomic<int> count{0};
};

// A thread that raise_in_callers() may have to interrupt.
struct Caller {
  const unsigned long thread = PyThread_get_thread_ident();
  std::atomic<bool> needs_error{false};
  bool has_pending_error = false;  // needs the GIL
};

Caller& own_caller() {
  thread_local ForkGuard fork_guard;
  thread_local std::shared_ptr<Caller> caller;
  if (!caller || fork_guard.forked()) {
    fork_guard = {};
    caller = std::make_shared<Caller>();
    per_process<WeakRegistry<Caller>>().add(caller);
  }
  return *caller;
}

template <typename Result>
Result ask_delegates(const char* function, const auto&... arguments) {
  const py::gil_scoped_acquire gil;
  try {
    return py::module_::import("ucc_safe._delegates")
        .attr(function)(arguments...)
        .template cast<Result>();
  } catch (const py::error_already_set& error) {
    throw EngineError(first_line(error));
  }
}

}  // namespace

// Makes a pending KeyboardInterrupt replace the error that it caused.
void register_error_translator() {
  error_from_native =
      py::object(py::module_::import("ucc_safe.errors").attr("from_native")).release();
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (Raised& error) {
      if (PyErr_CheckSignals() == 0) {
        error.restore();
      }
    }
  });
}

std::exception_ptr make_error(const Failure& failure) {
  const py::gil_scoped_acquire gil;
  // Cancel any asynchronous exception, or it would be raised inside the handler of this one.
  Caller& caller = own_caller();
  caller.needs_error = false;
  if (std::exchange(caller.has_pending_error, false)) {
    PyThreadState_SetAsyncExc(caller.thread, nullptr);
  }
  const py::object error = new_error(failure);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  return take_python_error();
}

void check_signals() {
  if (gettid() == getpid() && !retired()) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) {
      py::error_already_set raised;
      if (raised.trace()) {
        PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
      }
      std::string remark = remark_on(raised.value().ptr());
      raised.restore();
      // NOLINTNEXTLINE(bugprone-std-exception-baseclass): so that nothing swallows it
      throw Interrupted{take_python_error(), std::move(remark)};
    }
  }
}

c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const std::string& address) {
  return ask_delegates<c10::intrusive_ptr<c10d::Backend>>("make_gloo", store, rank, size, address);
}

c10::intrusive_ptr<c10d::Backend> make_vendor_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const VendorSpec& spec) {
  return ask_delegates<c10::intrusive_ptr<c10d::Backend>>(
      "make_vendor_backend", spec.device, store, spec.name, spec.rank, spec.ranks, spec.options,
      spec.is_pair, spec.is_nonblocking);
}

std::uintptr_t unwatched_communicator(const c10::intrusive_ptr<c10d::Backend>& vendor_backend) {
  return ask_delegates<std::uintptr_t>("unwatched_communicator", vendor_backend);
}

std::string identify_device(c10::Device device) {
  return ask_delegates<std::string>("identify", device);
}

bool wants_high_priority(const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  return ask_delegates<bool>("wants_high_priority", options);
}

void note_device_call() { own_caller().needs_error.store(true, std::memory_order_relaxed); }

void note_failure_known() { own_caller().needs_error = false; }

void raise_in_callers(const Failure& failure) {
  if (retired()) {
    return;
  }
  const py::gil_scoped_acquire gil;
  const py::object type =
      py::module_::import("ucc_safe.errors").attr("class_for")(new_error(failure));
  for (const auto& caller : per_process<WeakRegistry<Caller>>().newest_first()) {
    if (caller->needs_error.exchange(false)) {
      caller->has_pending_error = true;
      PyThreadState_SetAsyncExc(caller->thread, type.ptr());
    }
  }
}

std::optional<std::string> try_with_gil(std::function<std::string()> ask, Seconds limit) try {
  const auto task = [ask = std::move(ask)] {
    std::optional<std::string> answer;
    ++per_process<GilUsers>().count;
    if (!retired()) {
      const py::gil_scoped_acquire gil;
      try {
        answer = ask();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no answer
      }
    }
    --per_process<GilUsers>().count;
    return answer;
  };
  Stopwatch waited;
  return run_blocking(task, [&] {
    if (waited.elapsed() > limit) {
      throw std::runtime_error("the GIL is held");
    }
  });
} catch (const std::runtime_error&) {
  return std::nullopt;
}

void retire() {
  has_retired = true;
  wait_briefly(1s, [] { return per_process<GilUsers>().count == 0; });
}

bool retired() { return has_retired; }

}  // namespace ucc_safe::python
