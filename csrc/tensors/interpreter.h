// What the C++ code needs from the Python interpreter; python/ implements it. Each function takes
// the GIL itself if it needs it.
#pragma once

#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "common/call_origin.h"
#include "common/error.h"

namespace ucc_safe::python {

// Our Python exception, in a form that passes unchanged through torch's C++ code and its futures.
std::exception_ptr make_error(const Failure& failure);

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

// A CancelCheck. On the main thread it runs Python's signal handlers.
void check_signals();

// " while handling ...", if this thread is handling an exception; else empty.
std::string exception_remark();

// Sets the place, stack and remark from this thread's Python frames, if it has any.
void locate_caller(CallOrigin& origin);

// The Python stacks of all threads. Async-signal-safe; in faulthandler's format.
std::string_view dump_stacks(std::span<char> buffer);

// Shortened stacks, main thread first, for a stall report. Waits briefly for the GIL.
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
std::uintptr_t unwatched_communicator(const c10::intrusive_ptr<c10d::Backend>& vendor_backend);
// An id that differs between the physical devices of a host.
std::string identify_device(c10::Device device);
bool wants_high_priority(const c10::intrusive_ptr<c10d::Backend::Options>& options);

// raise_in_callers() raises the failure, at their next line of Python, in all threads that have
// called note_device_call() and seen no failure since. The first two functions do not take the GIL.
void note_device_call();
void note_failure_known();
void raise_in_callers(const Failure& failure);

// Called at exit, without the GIL. After it, only the main thread uses the interpreter.
void retire();
bool retired();

}  // namespace ucc_safe::python
