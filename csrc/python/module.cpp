// The Python bindings.
#include <pybind11/chrono.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/backend.h"
#include "c10d/live_groups.h"
#include "c10d/reconfigurable_backend.h"
#include "diagnostics/report.h"
#include "engines/ucc/ucc_engine.h"
#include "python/internal.h"
#include "tensors/torch_store.h"

using namespace pybind11::literals;

namespace ucc_safe::python {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

py::object vendor_of(Backend& backend) {
  return py::cast(without_gil([&] { return backend.vendor_backend(); }));
}

auto forward_to_vendor(const char* method) {
  return [method](Backend& self, const py::args& arguments, const py::kwargs& keywords) {
    return vendor_of(self).attr(method)(*arguments, **keywords);
  };
}

void bind_backend(py::module_& module) {
  py::class_<BackendOptions, c10d::Backend::Options, c10::intrusive_ptr<BackendOptions>>(module,
                                                                                         "Options")
      .def("__deepcopy__", [](const BackendOptions& self, const py::dict&) {
        return c10::make_intrusive<BackendOptions>(self);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def_property_readonly(
          "job", [](Backend& self) { return translate_errors([&] { return self.group().job(); }); })
      .def_property_readonly("calls_made", &Backend::getSequenceNumberForGroup)
      .def_property_readonly("aborts", [](Backend& self) { return self.group().aborts(); })
      .def_readwrite("offers_abort_hooks", &Backend::offers_abort_hooks)
      .def("get_error",
           [](Backend& self) {
             const c10d::ErrorType error = without_gil([&] { return self.getError(); });
             // A CPU build of torch does not bind that enum.
             const py::object type = py::getattr(py::module_::import("torch._C._distributed_c10d"),
                                                 "ErrorType", py::type::of(py::int_()));
             return type(static_cast<int>(error));
           })
      .def("_set_default_timeout", &Backend::setTimeout)
      .def("perform_nocolor_split", [](Backend&, const py::object&) {})
      .def("_comm_ptr",
           [](Backend& self) {
             const py::object pointer = vendor_of(self).attr("_comm_ptr")();
             self.device().lend_communicator();
             return pointer;
           })
      .def("register_mem_pool", forward_to_vendor("register_mem_pool"))
      .def("deregister_mem_pool", forward_to_vendor("deregister_mem_pool"));

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  py::class_<ReconfigurableBackend, c10d::Backend, c10::intrusive_ptr<ReconfigurableBackend>>(
      module, "ReconfigurableBackend")
      .def_property_readonly("options", &ReconfigurableBackend::getBackendOptions)
      .def("_set_default_timeout", &ReconfigurableBackend::setTimeout);
#endif

  // The old memory stays with the storage's Python object, which lives as long as the storage.
  module.def("move_storage", [](const py::object& storage, const py::function& move) {
    py::object result;
    auto memory = std::make_unique<at::DataPtr>(
        move_keeping_memory(torch::createStorage(storage.ptr()), [&] { result = move(); }));
    if (any_group_is_busy()) {
      storage.attr("_previous_memory") =
          py::capsule(memory.release(), [](void* kept) { delete static_cast<at::DataPtr*>(kept); });
    }
    return result;
  });

  module.def(
      "create",
      [](StorePtr store, std::string name, int rank, std::vector<int> ranks, double timeout,
         bool is_world, int world_size, std::shared_ptr<Job> job, std::vector<int> job_ranks,
         std::vector<DeviceEngine> device_engines, VendorOptions vendor_options, Backend* parent,
         bool is_side, std::optional<int> process_rank,
         [[maybe_unused]] bool is_reconfigurable) -> c10::intrusive_ptr<c10d::Backend> {
        GroupOptions options{nullptr,
                             {std::move(name), rank, std::move(ranks)},
                             Seconds(timeout),
                             is_world,
                             world_size,
                             std::move(job),
                             std::move(job_ranks),
                             std::move(device_engines),
                             is_side,
                             process_rank};
        if (parent != nullptr) {
          options.is_cancelled = parent->group().watch_for_end();
        }
#ifdef C10D_BACKEND_HAS_RECONFIGURE
        if (is_reconfigurable) {
          return c10::make_intrusive<ReconfigurableBackend>(std::move(store), std::move(options),
                                                            std::move(vendor_options));
        }
#endif
        return c10::make_intrusive<Backend>(std::move(store), std::move(options),
                                            std::move(vendor_options));
      },
      "store"_a, "name"_a, "rank"_a, "ranks"_a, "timeout"_a, "is_world"_a, "world_size"_a, "job"_a,
      "members"_a, "device_engines"_a, "vendor_options"_a, "parent"_a, "is_side"_a,
      "process_rank"_a, "is_reconfigurable"_a, WithoutGil());
}

void bind_job(py::module_& module) {
  py::class_<DeviceEngine>(module, "DeviceEngine")
      .def(py::init<std::string, std::string, std::string>());

  py::class_<Job, std::shared_ptr<Job>>(module, "Job")
      .def_property_readonly("id", &Job::id)
      .def_property_readonly("member", &Job::self)
      .def_property("world", &Job::world, &Job::set_world)
      .def("is_excluded",
           [](const Job& job) { return job.view().has_backed_others(job.world_group()); })
      .def("address_of",
           [](const Job& job, int job_rank) { return job.interface_of(job_rank).address; })
      .def("peer_states",
           [](const Job& job) {
             constexpr std::array kKinds{"present", "unreachable", "died", "left", "failed"};
             py::dict states;
             for (const auto& [job_rank, state] : job.view().peer_states()) {
               states[py::int_(job_rank)] = py::make_tuple(
                   kKinds.at(static_cast<std::size_t>(state.value.kind)), text(state.value.detail));
             }
             return states;
           })
      .def("propose",
           [](const Job& job, std::uint64_t attempt, std::uint16_t port) {
             job.view().announce(0, StoreAddress{attempt, port});
           })
      .def("proposed_port",
           [](const Job& job, int job_rank, std::uint64_t attempt) {
             const auto proposal = value_at(job.view().notices<StoreAddress>(0), job_rank);
             return proposal && proposal->value.attempt == attempt
                        ? std::optional(proposal->value.port)
                        : std::nullopt;
           })
      .def("fail_groups", fail_groups, WithoutGil());
  module.def("keep_gpu_from_now_on", keep_gpu_from_now_on);

  // For the listener of a TCPStore; see common/admission.h.
  module.def("guard_store", [](int listener) {
    hook_torch_sockets();
    guard_listener(listener);
  });
  module.def("open_store", [](std::uint16_t port, std::optional<int> listener, bool is_guarded) {
    if (is_guarded) {
      hook_torch_sockets();
    }
    open_store(port, listener, is_guarded);
  });
}

void bind_exit_hooks(py::module_& module) {
  module.def("on_uncaught_exception", on_uncaught_exception);
  module.def(
      "report_exception",
      [](const std::string& kind, const std::string& reason, const std::string& message,
         const std::string& traceback, const std::vector<int>& ranks) {
        publish_exit_reason(reason);
        report({kind, message, traceback, ranks, true});
      },
      WithoutGil());
  module.def("watch_for_interrupts", watch_for_interrupts);
  module.def("delay_sigterm_after_a_loss", delay_sigterm_after_a_loss);
  module.def("close_all_groups", close_all_groups, WithoutGil());
}

void bind_diagnostics(py::module_& module) {
  module.def("locate_ucc", locate_ucc);
  module.def("describe_ucc", describe_ucc, WithoutGil());
  module.def("instruction_set", kernels::instruction_set);
  module.def("settings", [] {
    py::list rows;
    for (const Settings::Row& row : read_settings().rows) {
      rows.append(py::dict("name"_a = row.name, "value"_a = text(row.value),
                           "default"_a = row.fallback, "must_match"_a = row.must_match));
    }
    return rows;
  });
  module.def("interfaces", [] {
    py::list all;
    for (const Interface& one : this_host().interfaces) {
      all.append(py::dict("name"_a = one.name, "address"_a = one.address, "mbps"_a = one.mbps,
                          "loopback"_a = one.loopback));
    }
    return all;
  });
}

// For the tests of the rendezvous. Runs one allgather per payload, through the store alone.
auto allgather(StorePtr store, int rank, int size, const std::vector<std::string>& payloads,
               double timeout) {
  const auto rounds = without_gil([&] {
    return allgather_all(std::make_shared<TorchStore>(std::move(store)), rank, size, payloads,
                         Seconds(timeout), check_signals);
  });
  std::vector<std::vector<py::bytes>> results;
  results.reserve(rounds.size());
  for (const auto& round : rounds) {
    results.emplace_back(round.begin(), round.end());
  }
  return results;
}

}  // namespace
}  // namespace ucc_safe::python

PYBIND11_MODULE(_C, module) {
  using namespace ucc_safe::python;
  pybind11::module_::import("torch.distributed");
  register_error_translator();
  set_program_hooks();
  bind_job(module);
  bind_backend(module);
  bind_status(module);
  bind_stack_printer(module);
  bind_exit_hooks(module);
  bind_diagnostics(module);
  module.def("allgather", allgather);
}
