// Streams and events of any accelerator, through c10 alone, so that the build needs no toolkit.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

namespace ucc_safe {

// A point in a stream. It is recorded when it is made, since waiting on an event that is not yet
// recorded does nothing. Any thread may call.
class Mark {
 public:
  explicit Mark(c10::Stream stream);
  Mark(const Mark&) = delete;
  Mark& operator=(const Mark&) = delete;
  ~Mark();

  bool passed() const;
  // Later work on `stream` runs after this point. The host does not wait.
  void precede(c10::Stream stream) const;

 private:
  const c10::Device device_;
  c10::Event event_;
};

c10::Stream current_stream(c10::Device device);
c10::Stream pooled_stream(c10::Device device, bool high_priority);
bool is_capturing(c10::Stream stream);

// Keeps the caching allocator from reusing the tensor's memory before `stream` is done with it.
void keep_for(const at::Tensor& tensor, c10::Stream stream);

// For a thread of ours: it uses this device alone, and does not disturb another's graph capture.
void dedicate_thread_to(c10::Device device);

}  // namespace ucc_safe
