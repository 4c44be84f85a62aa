#include "device/cuda_driver.h"

#include <dlfcn.h>

#include <optional>

namespace ucc_safe {
namespace {

std::optional<CudaDriver> load_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  CudaDriver driver{};
  const bool complete = library != nullptr &&
                        find(driver.map_host_memory, "cuMemHostGetDevicePointer_v2") &&
                        find(driver.wait_value, "cuStreamWaitValue32_v2") &&
                        find(driver.write_value, "cuStreamWriteValue32_v2") &&
                        find(driver.create_stream, "cuStreamCreateWithPriority") &&
                        find(driver.is_capturing, "cuStreamIsCapturing") &&
                        find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  return complete ? std::optional(driver) : std::nullopt;
}

}  // namespace

const CudaDriver* CudaDriver::of(c10::Device device) {
  if (!device.is_cuda()) {
    return nullptr;
  }
  static const std::optional<CudaDriver> driver = load_driver();
  return driver ? &*driver : nullptr;
}

}  // namespace ucc_safe
