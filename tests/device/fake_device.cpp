// A device in torch's PrivateUse1 slot whose memory is the host's, so that real UCC can move it.
// Each stream is a thread, so work really runs after the call that enqueued it has returned.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <condition_variable>
#include <deque>
#include <thread>

namespace {

using Job = std::function<void()>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

struct {
  std::atomic<bool> reductions_do_nothing;
  std::atomic<int> copy_ms;
} faults;

class Queue {
 public:
  static Queue& of(c10::StreamId id) {
    static std::mutex mutex;
    static auto& queues = *new std::map<c10::StreamId, Queue>;
    const std::scoped_lock lock(mutex);
    return queues[id];
  }

  Queue() {
    std::thread([this] { work(); }).detach();
  }
  void push(Job job) {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    ++pushed_;
    changed_.notify_all();
  }
  std::uint64_t pushed() const { return pushed_; }
  std::uint64_t finished() const { return finished_; }
  void await(std::uint64_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= count; });
  }

 private:
  void work() {
    for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
      changed_.wait(lock, [&] { return !jobs_.empty(); });
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      std::exchange(job, nullptr)();
      lock.lock();
      ++finished_;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  std::atomic<std::uint64_t> pushed_{0};
  std::atomic<std::uint64_t> finished_{0};
};

struct Point {
  explicit Point(c10::StreamId stream) : queue(&Queue::of(stream)), count(queue->pushed()) {}
  bool passed() const { return queue->finished() >= count; }
  void await() const { queue->await(count); }

  Queue* queue;
  std::uint64_t count;
};

thread_local c10::StreamId current = 0;

void enqueue(Job job) { Queue::of(current).push(std::move(job)); }

struct Allocator final : c10::Allocator {
  static Allocator& instance() {
    static auto* allocator = new Allocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    auto* memory = new std::vector<char>(size, 0x55);
    return {memory->data(), memory,
            [](void* block) { delete static_cast<std::vector<char>*>(block); }, kDevice};
  }
  void copy_data(void*, const void*, std::size_t) const override { std::abort(); }
};

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
  }

  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(c10::Device) const override { return stream(current); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current, next.id()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    static std::atomic<int> taken;
    return stream(++taken);
  }
  bool isStreamCapturing(const c10::Stream&) const { return false; }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    delete static_cast<Point*>(std::exchange(*event, new Point(on.id())));
  }
  void block(void* event, const c10::Stream& on) const override {
    Queue::of(on.id()).push([point = *static_cast<Point*>(event)] { point.await(); });
  }
  bool queryEvent(void* event) const override { return static_cast<Point*>(event)->passed(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Point*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

// What a kernel gets: the same memory as a CPU tensor, which keeps it alive.
at::Tensor raw(const at::Tensor& tensor) {
  at::Tensor view = at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [kept = tensor.storage()](void*) {},
      at::dtype(tensor.dtype()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const std::chrono::milliseconds delay(faults.copy_ms);
  enqueue([to = raw(to), from = raw(from), delay] {
    std::this_thread::sleep_for(delay);
    to.copy_(from);
  });
  if (!non_blocking && (to.is_cpu() || from.is_cpu())) {
    Point(current).await();
  }
  return to;
}

at::Tensor& multiply(at::Tensor& tensor, const at::Scalar& factor) {
  enqueue([tensor = raw(tensor), factor] { tensor.mul_(factor); });
  return tensor;
}

// Runs an operator whose last argument is its output, as the CPU would, on the current stream.
void run_into_output(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  stack->push_back(arguments.back());
  for (c10::IValue& argument : arguments) {
    argument = argument.isTensor() ? raw(argument.toTensor()) : argument;
  }
  if (!faults.reductions_do_nothing) {
    enqueue([op, arguments]() mutable { op.callBoxed(arguments); });
  }
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &Allocator::instance(), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &Allocator::instance(), kKeys,
                                           c10::dtype_or_default(dtype));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("copy_", copy);
  library.impl("mul_.Scalar", multiply);
  for (const char* name : {"sum.IntList_out", "mean.out", "prod.int_out", "amin.out", "amax.out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_into_output>());
  }
}

}  // namespace

PYBIND11_MODULE(fake_device, module) {
  c10::impl::registerDeviceGuard(kType, new Runtime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &Allocator::instance());

  module.def("slow_down_copies", [](int ms) { faults.copy_ms = ms; });
  module.def("drop_reductions", [] { faults.reductions_do_nothing = true; });
}
