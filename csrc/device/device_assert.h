// The means to stop a GPU, so that nothing can be read from it any more.
#pragma once

#include "device/streams.h"

namespace ucc_safe {

// A failed device-side assert ends every kernel of the process on that device, and makes all later
// copies and synchronisations raise. Any thread may call.
class DeviceAssert {
 public:
  // Loads the kernel and allocates now. Either could wait for ever behind a kernel that is stuck.
  explicit DeviceAssert(c10::Device device);

  // These may block.
  void fire(const std::string& message) const;
  bool has_taken_effect() const;

 private:
  const PrivateStream stream_;
  at::Tensor false_;
};

}  // namespace ucc_safe
