// Stops a GPU, so that no corrupt result can be read from it.
#pragma once

#include "device/streams.h"

namespace ucc_safe {

// A failed device-side assert ends all of the process's kernels on that device, and makes all later
// copies and synchronisations raise. Thread-safe.
class DeviceAssert {
 public:
  // Loads the kernel and allocates now, since either could hang later behind a stuck kernel.
  explicit DeviceAssert(c10::Device device);

  // These may block.
  void fire(const std::string& message) const;
  bool has_taken_effect() const;

 private:
  const PrivateStream stream_;
  at::Tensor false_;
};

}  // namespace ucc_safe
