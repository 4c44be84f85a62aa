#include "backend/device/streams.h"

#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

namespace ucc_safe {
namespace {

const c10::impl::DeviceGuardImplInterface& runtime_of(c10::Device device) {
  return *c10::impl::getDeviceGuardImpl(device.type());
}

// Older releases of torch cannot tell.
bool capturing_if_known(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return false;
  }
}

}  // namespace

// Without the guards, c10 switches back to the thread's own device after each of these. On a thread
// that never chose one, that creates a context on device 0.

Mark::Mark(c10::Stream stream) : device_(stream.device()), event_(stream.device_type()) {
  const c10::DeviceGuard guard(device_);
  event_.record(stream);
}

Mark::~Mark() {
  try {
    const c10::DeviceGuard guard(device_);
    const c10::Event dying(std::move(event_));
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a broken device is reported by use
  }
}

bool Mark::passed() const {
  const c10::DeviceGuard guard(device_);
  return event_.query();
}

void Mark::precede(c10::Stream stream) const {
  const c10::DeviceGuard guard(device_);
  event_.block(stream);
}

c10::Stream current_stream(c10::Device device) { return runtime_of(device).getStream(device); }

c10::Stream pooled_stream(c10::Device device, bool high_priority) {
  const c10::DeviceGuard guard(device);
  return runtime_of(device).getStreamFromGlobalPool(device, high_priority);
}

bool is_capturing(c10::Stream stream) {
  const c10::DeviceGuard guard(stream.device());
  return capturing_if_known(stream);
}

void keep_for(const at::Tensor& tensor, c10::Stream stream) {
  if (tensor.is_sparse()) {
    const auto& sparse = *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    keep_for(sparse.indices(), stream);
    keep_for(sparse.values(), stream);
  } else if (tensor.has_storage() && tensor.storage().data() != nullptr) {
    runtime_of(stream.device()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }
}

void dedicate_thread_to(c10::Device device) {
  runtime_of(device).setDevice(device);
  // By default, a query on any thread invalidates a capture. c10 has no call to change that.
  if (void* driver = device.is_cuda() ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : nullptr) {
    int mode = 1;  // CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    if (void* exchange = dlsym(driver, "cuThreadExchangeStreamCaptureMode")) {
      reinterpret_cast<int (*)(int*)>(exchange)(&mode);
    }
  }
}

}  // namespace ucc_safe
