#include "backend/python.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

namespace py = pybind11;

namespace ucc_safe::python {
namespace {

std::atomic<bool> has_retired{false};
py::handle error_from_native;  // kept for good, since nothing can be imported while Python ends

// Unlike pybind11's own exception, torch's can be raised again and again, as a future's is.
struct Raised : python_error {};

std::exception_ptr take_python_error() {
  Raised error;
  error.persist();
  return std::make_exception_ptr(error);
}

}  // namespace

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
  const py::object error =
      error_from_native(error_name(failure.kind), py::bytes(failure.message), failure.ranks);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  return take_python_error();
}

void check_signals() {
  if (gettid() == getpid() && !retired()) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) {
      // NOLINTNEXTLINE(bugprone-std-exception-baseclass): so that nothing swallows it
      throw Interrupted{take_python_error()};
    }
  }
}

bool sigint_raises() {
  if (retired()) {
    return false;
  }
  const py::gil_scoped_acquire gil;
  const auto signal = py::module_::import("signal");
  return signal.attr("getsignal")(signal.attr("SIGINT")).is(signal.attr("default_int_handler"));
}

std::string departure_remark() {
  if (retired()) {
    return "";
  }
  const py::gil_scoped_acquire gil;
  return py::module_::import("ucc_safe._endings").attr("departure_remark")().cast<std::string>();
}

c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const std::string& address) {
  const py::gil_scoped_acquire gil;
  try {
    return py::module_::import("ucc_safe._delegates")
        .attr("make_gloo")(store, rank, size, address)
        .cast<c10::intrusive_ptr<c10d::Backend>>();
  } catch (const py::error_already_set& error) {
    throw EngineError(first_line(error));
  }
}

std::pair<c10::intrusive_ptr<c10d::Backend>, std::string> make_delegate(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, c10::Device device) {
  const py::gil_scoped_acquire gil;
  try {
    return py::module_::import("ucc_safe._delegates")
        .attr("make_for")(store, rank, size, device)
        .cast<std::pair<c10::intrusive_ptr<c10d::Backend>, std::string>>();
  } catch (const py::error_already_set& error) {
    throw EngineError(first_line(error));
  }
}

void retire() { has_retired = true; }

bool retired() { return has_retired; }

}  // namespace ucc_safe::python
