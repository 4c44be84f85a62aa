#include "device/streams.h"

#include <c10/core/DeviceGuard.h>

#include "common/log.h"
#include "common/process.h"
#include "device/cuda_driver.h"
#include "tensors/compat.h"

namespace ucc_safe {
namespace {

const c10::impl::DeviceGuardImplInterface& runtime_of(c10::Device device) {
  return *c10::impl::getDeviceGuardImpl(device.type());
}

// Streams are never destroyed, since torch's allocator may record an event on one much later.
struct SpareStreams {
  std::mutex mutex;
  std::array<std::unordered_map<c10::Device, std::vector<c10::Stream>>, 2> by_priority;
};

c10::Stream take_private_stream(c10::Device device, bool high_priority) {
  auto& spare = per_process<SpareStreams>();
  {
    const std::scoped_lock lock(spare.mutex);
    if (auto& streams = spare.by_priority.at(high_priority)[device]; !streams.empty()) {
      const c10::Stream stream = streams.back();
      streams.pop_back();
      return stream;
    }
  }
  const CudaDriver* driver = CudaDriver::of(device);
  if (driver == nullptr) {
    return pooled_stream(device, high_priority);  // such a device has no gates
  }
  const c10::DeviceGuard guard(device);
  const Event event(current_stream(device));  // gives this thread a context, which the driver needs
  constexpr unsigned kNonBlocking = 1;
  constexpr int kHighestPriority = -100;  // the driver clamps it
  void* handle = nullptr;
  TORCH_CHECK(
      driver->create_stream(&handle, kNonBlocking, high_priority ? kHighestPriority : 0) == 0,
      "cannot create a stream on ", device);
  // As for torch.cuda.ExternalStream, the id is the handle.
  return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
}

}  // namespace

PrivateStream::PrivateStream(c10::Device device, bool high_priority)
    : stream_(take_private_stream(device, high_priority)), high_priority_(high_priority) {}

PrivateStream::~PrivateStream() {
  auto& spare = per_process<SpareStreams>();
  const std::scoped_lock lock(spare.mutex);
  spare.by_priority.at(high_priority_)[stream_.device()].push_back(stream_);
}

// Without the guards, c10 switches back to the thread's own device after each of these. On a thread
// that never chose one, that creates a context on device 0.

#if UCC_SAFE_TORCH_AT_LEAST(2, 16)
constexpr auto kTimedEvent = c10::EventFlag::TIMING;
#else
constexpr auto kTimedEvent = c10::EventFlag::BACKEND_DEFAULT;
#endif

Event::Event(c10::Stream stream, bool is_timed)
    : stream_(stream),
      event_(stream.device_type(), is_timed && stream.device().is_cuda()
                                       ? kTimedEvent
                                       : c10::EventFlag::PYTORCH_DEFAULT) {
  const c10::DeviceGuard guard(stream_.device());
  event_.record(stream);
}

Event::~Event() {
  try {
    const c10::DeviceGuard guard(stream_.device());
    const c10::Event dying(std::move(event_));
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a broken device is reported by use
  }
}

bool Event::query() const {
  const c10::DeviceGuard guard(stream_.device());
  return event_.query();
}

Seconds Event::time_until(const Event& later) const {
  const c10::DeviceGuard guard(stream_.device());
  return Seconds(stream_.device().is_cuda() ? event_.elapsedTime(later.event_) / 1000 : 0);
}

void Event::block(c10::Stream stream) const {
  if (stream != stream_) {
    const c10::DeviceGuard guard(stream_.device());
    event_.block(stream);
  }
}

c10::Stream current_stream(c10::Device device) { return runtime_of(device).getStream(device); }

c10::Stream pooled_stream(c10::Device device, bool high_priority) {
  const c10::DeviceGuard guard(device);
  return runtime_of(device).getStreamFromGlobalPool(device, high_priority);
}

bool is_capturing(c10::Stream stream) {
  const c10::DeviceGuard guard(stream.device());
#if UCC_SAFE_TORCH_AT_LEAST(2, 12)
  return stream.is_capturing();
#else
  const CudaDriver* driver = CudaDriver::of(stream.device());
  int status = 0;
  return driver != nullptr && driver->is_capturing(stream.native_handle(), &status) == 0 &&
         status != 0;
#endif
}

void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (tensor.has_storage() && tensor.storage().data() != nullptr) {
    runtime_of(stream.device()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }
}

void dedicate_thread_to(c10::Device device) noexcept {
  try {
    runtime_of(device).setDevice(device);
  } catch (const std::exception& error) {
    log(Level::Debug, error.what());  // the thread's next use of the device fails too, and says why
  }
  // By default, a query on any thread invalidates a capture.
  if (const CudaDriver* driver = CudaDriver::of(device)) {
    int mode = 1;  // CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    driver->exchange_capture_mode(&mode);
  }
}

}  // namespace ucc_safe
