// A call's event in torch's profiler.
#pragma once

#include <ATen/record_function.h>

#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "tensors/tensor_op.h"

namespace ucc_safe {

struct Label {
  c10d::OpType type;
  const char* title;  // as the profiler shows it
};

// Whether anything but follow_labels() observes record_function() scopes on this thread.
bool is_profiled();
Label label_of(const Signature& signature);
Tensors profiled_inputs(const TensorOps& ops);

// The event of a call on a device. It covers the launch, so the kernels show up under it.
class ProfiledLaunch {
 public:
  explicit ProfiledLaunch(const TensorOps& ops);

 private:
  std::optional<at::RecordFunction> record_;
};

// A profile frees its events when it stops, but torch's `end` callback would still write to its
// event. The returned wrapper checks first, so only a race with the stop itself remains. Call this
// on the thread that began the event.
std::function<void()> guard_profiler_end(std::function<void()> end);

}  // namespace ucc_safe
