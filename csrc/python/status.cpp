// What Python can ask about the state of a group.
#include <torch/csrc/utils/pybind.h>

#include "c10d/backend.h"
#include "python/internal.h"
#include "tensors/callback_executor.h"
#include "tensors/labels.h"

using namespace pybind11::literals;

namespace ucc_safe::python {
namespace {

py::dict status_of(Backend& backend) {
  Group::Status status = without_gil([&] { return backend.group().status(); });
  py::dict engines("cpu"_a = status.engines);
  if (const auto device = backend.device().describe(status)) {
    engines[py::str(device->device_type)] = device->engines;
  }
  py::dict declined;
  for (const auto& [engine, reason] : status.declined) {
    declined[py::str(engine)] = text(reason);
  }
  const auto job = backend.group().job();
  return py::dict("engines"_a = engines, "transports"_a = status.transports,
                  "declined"_a = declined, "calls"_a = status.calls,
                  "ranks"_a = backend.group().group_info().ranks,
                  "interface"_a = job ? py::cast(job->interface().name) : py::none(),
                  "error"_a = status.failure ? text(status.failure->message) : py::none(),
                  "slow"_a = status.slow);
}

// For deadlock detection: says why the program may still make a call, or is empty if it cannot.
std::string find_other_actor(const std::vector<pthread_t>& blocked) {
  // A callback may start a thread, and a thread may add a callback, so look before and after.
  const bool had_futures = !CallbackExecutor::instance().is_idle();
  const auto ask = [blocked] {
    return py::module_::import("ucc_safe._deadlocks")
        .attr("find_other_actor")(blocked)
        .cast<std::string>();
  };
  const auto actor = try_with_gil(ask, 200ms);
  return had_futures || !CallbackExecutor::instance().is_idle()
             ? "has a future that may run a callback"
             : actor.value_or("has a busy thread");
}

}  // namespace

py::object text(const std::string& bytes) {
  return py::bytes(printable(bytes)).attr("decode")("utf-8", "replace");
}

void set_program_hooks() {
  program_hooks = {.label = read_label,
                   .locate = locate_caller,
                   .find_other_actor = find_other_actor,
                   .describe_stacks = describe_stacks,
                   .dump_stacks = dump_stacks,
                   .check_signals = check_signals,
                   .start_threads = [] { CallbackExecutor::instance().start(); }};
}

void bind_status(py::module_& module) {
  module.def("status", status_of);
  module.def(
      "note_group_name",
      [](const std::shared_ptr<Job>& job, const std::string& name, const std::vector<int>& ranks) {
        Monitor::of(job)->activity()->note_naming(name, ranks);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace ucc_safe::python
