// All that the C++ code asks of the interpreter, which python/ provides. Each function takes the
// GIL as it needs it.
#pragma once

#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "common/error.h"

namespace ucc_safe::python {

// Our Python exception, in a form that passes unchanged through torch's C++ code and its futures.
std::exception_ptr make_error(const Failure& failure);

// Lets a KeyboardInterrupt that is due take the place of the error that it has caused.
void register_error_translator();

// Turns an Error or Interrupted from `body` into the Python exception.
template <typename Body>
auto translate_errors(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    std::rethrow_exception(make_error(error.failure()));
  } catch (const Interrupted& interrupted) {
    std::rethrow_exception(interrupted.raised);
  }
}

// A Watch. On the main thread it runs Python's signal handlers.
void check_signals();

// Whether Ctrl-C means KeyboardInterrupt, and not some handler of the user's.
bool sigint_raises();

// How a departure notice goes on, if this thread is handling an exception.
std::string departure_remark();

// The Python stacks of all threads. Async-signal-safe; in faulthandler's format.
std::string_view dump_stacks(std::span<char> buffer);

// For a rank that others wait for: shortened, with the main thread first. It waits a moment for the
// GIL.
std::string describe_stacks();

struct VendorSpec {
  std::string name;
  int rank = 0;
  std::vector<int> ranks;  // global
  c10::Device device;
  c10::intrusive_ptr<c10d::Backend::Options> options;  // the user's; may be null
  bool is_pair = false;
  bool is_nonblocking = false;
};

// torch's own backend for the device. These two throw EngineError.
c10::intrusive_ptr<c10d::Backend> make_vendor_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const VendorSpec& spec);
// What tells the device from the host's others.
std::string identify_device(c10::Device device);
bool wants_high_priority(const c10::intrusive_ptr<c10d::Backend::Options>& options);

// Raises the failure, at their next line of Python, in the threads that have made a call on a
// device and have not learnt of a failure since. The first two need no GIL.
void note_device_call();
void note_failure_known();
void raise_in_callers(const Failure& failure);

// At exit. From then on, threads other than the main one leave the interpreter alone.
void retire();
bool retired();

}  // namespace ucc_safe::python
