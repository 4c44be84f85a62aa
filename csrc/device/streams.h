// Streams and events of any accelerator, through c10, so that the build needs no toolkit.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

namespace ucc_safe {

// It is recorded when it is made, since waiting on an event that is not yet recorded does nothing.
// Any thread may call the const methods.
class Event {
 public:
  explicit Event(c10::Stream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  c10::Stream stream() const { return stream_; }
  bool query() const;
  // Later work on `stream` runs after this event. The host does not wait.
  void block(c10::Stream stream) const;

 private:
  const c10::Stream stream_;
  c10::Event event_;
};

// A stream that nobody else uses. torch hands out the 32 streams of a pool in turn, so one of those
// could make unrelated work wait behind a gate. Any thread may call.
class PrivateStream {
 public:
  explicit PrivateStream(c10::Device device);
  PrivateStream(const PrivateStream&) = delete;
  PrivateStream& operator=(const PrivateStream&) = delete;
  ~PrivateStream();

  operator c10::Stream() const { return stream_; }

 private:
  c10::Stream stream_;
};

c10::Stream current_stream(c10::Device device);
c10::Stream pooled_stream(c10::Device device, bool high_priority);
bool is_capturing(c10::Stream stream);

// Keeps the caching allocator from reusing the tensor's memory before `stream` is done with it.
void record_stream(const at::Tensor& tensor, c10::Stream stream);

// For a thread of ours: it opens no other device, and does not disturb another's graph capture.
void dedicate_thread_to(c10::Device device) noexcept;

}  // namespace ucc_safe
