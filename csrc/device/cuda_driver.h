// The CUDA driver calls that c10 lacks. They are looked up at run time, so that the build needs no
// toolkit.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace ucc_safe {

// Each returns 0 for success.
struct CudaDriver {
  // Null unless `device` is a CUDA device.
  static const CudaDriver* of(c10::Device device);

  int (*map_host_memory)(std::uint64_t* on_device, void* on_host, unsigned flags);
  int (*wait_value)(void* stream, std::uint64_t word, std::uint32_t least, unsigned flags);
  int (*write_value)(void* stream, std::uint64_t word, std::uint32_t value, unsigned flags);
  int (*create_stream)(void** stream, unsigned flags, int priority);
  int (*is_capturing)(void* stream, int* status);
  int (*exchange_capture_mode)(int* mode);
};

}  // namespace ucc_safe
