// What tests call, through __init__.py.
#include <atomic>

#include "model/journal.h"
#include "model/stream.h"
#include "nccl/communicator.h"
#include "nccl/faults.h"

using namespace cudasim;

extern "C" {

// Enqueues a kernel that runs until it is released, or until `seconds` from now.
void* cudasim_hold(int device, CUstream_st* handle, double seconds) {
  auto* const released = new std::atomic<bool>(false);  // never freed: a release may come any time
  Stream& stream = Stream::is_special(handle) ? Stream::default_of(device) : Stream::of(handle);
  stream.enqueue([&stream, released, seconds, start = Clock::now()] {
    stream.spin_until([&] { return *released || Clock::now() - start >= Seconds(seconds); });
  });
  return released;
}

void cudasim_release(void* hold) { *static_cast<std::atomic<bool>*>(hold) = true; }

// Valid until this thread's next call.
const char* cudasim_journal() {
  thread_local std::string text;
  text = journal_as_json();
  return text.c_str();
}

void cudasim_delay_next_communicator(double seconds) { nccl::faults.start_delay = seconds; }
void cudasim_fail_next_communicator() { nccl::faults.start_fails = true; }
void cudasim_corrupt_next_reduction() { nccl::faults.reduction_is_wrong = true; }
void cudasim_set_nccl_error() {
  nccl::faults.broken_communicators = nccl::communicators_made.load();
}
bool cudasim_is_poisoned(int device) { return is_device(device) && is_poisoned(device); }

}  // extern "C"
