// What the files of this folder share. The lower layers use tensors/interpreter.h instead.
#pragma once

#include <pybind11/stl.h>

#include <csignal>

#include "common/clock.h"
#include "tensors/interpreter.h"

namespace ucc_safe::python {

namespace py = pybind11;

// Calls into the backend from a binding. An Error becomes the Python exception.
auto without_gil(auto body) {
  const py::gil_scoped_release release;
  return translate_errors(body);
}

// Runs `ask` with the GIL, on another thread. Returns nullopt if it raises or Python is exiting, or
// if the GIL or a thread cannot be had in time.
std::optional<std::string> try_with_gil(std::function<std::string()> ask, Seconds limit);

// As exception_remark(), for the given exception. Needs the GIL.
std::string remark_on(PyObject* exception);

// Decodes text from another process, which need not be UTF-8. Needs the GIL.
py::object text(const std::string& bytes);

// Async-signal-safe.
inline struct sigaction action_of(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action;
}

// For module.cpp.
void register_error_translator();
void set_program_hooks();
void bind_status(py::module_& module);
void bind_stack_printer(py::module_& module);
void on_uncaught_exception(py::function report);
void watch_for_interrupts();
void delay_sigterm_after_a_loss();

}  // namespace ucc_safe::python
