#include "device/gate.h"

#include <ATen/ATen.h>

#include "common/doorbell.h"
#include "common/process.h"
#include "device/cuda_driver.h"
#include "device/streams.h"
#include "tensors/interpreter.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

using Word = std::atomic<std::uint32_t>;

// The memory is never freed, since a stream may read a word long after its owner is destroyed.
class WordPool {
 public:
  static WordPool& instance() { return per_process<WordPool>(); }

  Word* take() {
    std::unique_lock lock(mutex_);
    if (free_.empty()) {
      // Pinning may wait for the device, and give_back() must not block the progress thread.
      lock.unlock();
      const BelowAutograd guard;
      const auto page = std::make_shared<at::Tensor>(
          at::empty({kWordsInPage}, at::dtype(at::kInt).pinned_memory(true)));
      leak(page);
      lock.lock();
      for (int i = 0; i < kWordsInPage; ++i) {
        free_.push_back(static_cast<Word*>(page->data_ptr()) + i);
      }
    }
    Word* const word = std::construct_at(free_.back(), 0);
    free_.pop_back();
    return word;
  }

  void give_back(Word* word) {
    const std::scoped_lock lock(mutex_);
    free_.push_back(word);
  }

 private:
  static constexpr int kWordsInPage = 1024;

  std::mutex mutex_;
  std::vector<Word*> free_;
};

bool enqueue(auto CudaDriver::* operation, c10::Stream stream, Word* word, std::uint32_t value) {
  const CudaDriver* driver = CudaDriver::of(stream.device());
  const c10::DeviceGuard guard(stream.device());
  const auto attempt = [&] {
    std::uint64_t address = 0;
    return driver->map_host_memory(&address, word, 0) == 0 &&
           (driver->*operation)(stream.native_handle(), address, value, 0) == 0;
  };
  if (attempt()) {
    return true;
  }
  const Event event(stream);  // a runtime call gives this thread a CUDA context
  return attempt();
}

}  // namespace

void Gate::Ticket::open() const {
  if (word != nullptr) {
    word->store(number, std::memory_order_release);
  }
}

bool Gate::is_supported(c10::Stream stream) {
  if (CudaDriver::of(stream.device()) == nullptr) {
    return false;
  }
  const c10::DeviceGuard guard(stream.device());
  static Word* const kOpen = WordPool::instance().take();
  return enqueue(&CudaDriver::wait_value, stream, kOpen, 0);
}

Gate::Gate(bool supported) : word_(supported ? WordPool::instance().take() : nullptr) {}

void Gate::block(c10::Stream stream, Ticket ticket) {
  TORCH_CHECK(enqueue(&CudaDriver::wait_value, stream, ticket.word, ticket.number),
              "the driver refused cuStreamWaitValue32");
}

// The device compares numbers modulo 2^32, so this is ahead of every ticket.
void Gate::open_all() const {
  if (word_ != nullptr) {
    *word_ += 1U << 30;
  }
}

StreamFlag::StreamFlag(c10::Stream stream) {
  if (CudaDriver::of(stream.device()) != nullptr) {
    const c10::DeviceGuard guard(stream.device());
    word_ = WordPool::instance().take();
    if (enqueue(&CudaDriver::write_value, stream, word_, 1)) {
      return;
    }
    WordPool::instance().give_back(std::exchange(word_, nullptr));
  }
  const Event event(stream);
  poll_until([&] { return event.query(); }, python::check_signals);
}

StreamFlag::~StreamFlag() {
  if (word_ != nullptr && is_set()) {
    WordPool::instance().give_back(word_);
  }
}

}  // namespace ucc_safe
