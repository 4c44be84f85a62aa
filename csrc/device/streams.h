// Streams and events of any accelerator, through c10, so that the build needs no toolkit.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "common/clock.h"

namespace ucc_safe {

// Recorded on construction, since waiting on an unrecorded event does nothing. The const methods
// are thread-safe.
class Event {
 public:
  explicit Event(c10::Stream stream, bool is_timed = false);  // only CUDA's are ever timed
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  bool query() const;
  // Both must be timed, and have passed.
  Seconds time_until(const Event& later) const;
  // Later work on `stream` runs after this event. The host does not wait.
  void block(c10::Stream stream) const;

 private:
  const c10::Stream stream_;
  c10::Event event_;
};

// A stream that nothing else uses. torch hands out the 32 streams of a pool round-robin, so a gate
// on one of those could block unrelated work. Thread-safe.
class PrivateStream {
 public:
  explicit PrivateStream(c10::Device device, bool high_priority = true);
  PrivateStream(const PrivateStream&) = delete;
  PrivateStream& operator=(const PrivateStream&) = delete;
  ~PrivateStream();

  operator c10::Stream() const { return stream_; }

 private:
  const c10::Stream stream_;
  const bool high_priority_;
};

c10::Stream current_stream(c10::Device device);
c10::Stream pooled_stream(c10::Device device, bool high_priority);
bool is_capturing(c10::Stream stream);

// Keeps the caching allocator from reusing the tensor's memory before `stream` is done with it.
void record_stream(const at::Tensor& tensor, c10::Stream stream);

// Binds one of our threads to `device`, so that it creates no context on another device and does
// not invalidate another thread's graph capture.
void dedicate_thread_to(c10::Device device) noexcept;

}  // namespace ucc_safe
