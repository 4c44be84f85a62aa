#include "device/device_assert.h"

#include <ATen/ATen.h>

#include "common/log.h"
#include "common/text.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kLongestMessage = 240;  // torch refuses 255 characters

}  // namespace

DeviceAssert::DeviceAssert(c10::Device device) : stream_(device) {
  const c10::StreamGuard stream_guard(stream_);
  const BelowAutograd guard;
  try {
    const at::Tensor values = at::arange(2, at::kInt).to(device);
    at::_assert_async(values[1], "");
    false_ = values[0];
  } catch (const c10::NotImplementedError& error) {
    log(Level::Debug, error.what());  // the watchdog then has to end the process
  }
}

void DeviceAssert::fire(const std::string& message) const {
  try {
    const c10::StreamGuard guard(stream_);
    at::_assert_async(false_, message.substr(0, kLongestMessage));
  } catch (const std::exception& error) {
    log(Level::Debug, error.what());
  }
}

bool DeviceAssert::has_taken_effect() const {
  try {
    const c10::Stream stream = stream_;
    const c10::DeviceGuard guard(stream.device());
    stream.query();
    return false;
  } catch (const c10::AcceleratorError&) {
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace ucc_safe
