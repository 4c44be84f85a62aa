// A device for tests, in torch's PrivateUse1 slot, and a stand-in for NCCL on it.
//
// Its memory is the host's, but each stream is a thread, so work really runs after the call that
// enqueued it has returned. As on CUDA, the allocator reuses a block at once on the stream that
// allocated it, unless another stream was recorded on it.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <condition_variable>
#include <deque>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace {

using namespace std::chrono_literals;
using Job = std::function<void()>;
using Tensors = std::vector<at::Tensor>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
// Streams from here on are the high-priority pool, which only the backend uses.
constexpr c10::StreamId kFirstUrgent = 1000;

// Ways to break the device, so that a test can show what it would notice.
struct {
  std::atomic<bool> urgent_streams_ignore_waits;
  std::atomic<bool> other_streams_ignore_waits;
  std::atomic<bool> allocator_ignores_streams;
  std::atomic<bool> reductions_do_nothing;
  std::atomic<int> urgent_copy_ms;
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
thread_local std::optional<std::vector<Job>> graph;  // while this thread captures

void enqueue(Job job) {
  graph ? graph->push_back(std::move(job)) : Queue::of(current).push(std::move(job));
}

class Allocator final : public c10::Allocator {
 public:
  static Allocator& instance() {
    static auto* allocator = new Allocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    const std::scoped_lock lock(mutex_);
    auto found = std::ranges::find_if(blocks_, [&](const Block& block) {
      return block.is_free && block.memory.size() == size && block.stream == current &&
             std::ranges::all_of(block.awaited, &Point::passed);
    });
    Block& block = found != blocks_.end() && !graph ? *found : blocks_.emplace_back(size, current);
    block.is_free = false;
    return {block.memory.data(), &block, graph ? [](void*) {} : release, kDevice};
  }

  void record(const c10::DataPtr& data, c10::StreamId stream) {
    const std::scoped_lock lock(mutex_);
    static_cast<Block*>(data.get_context())->users.insert(stream);
  }

  void copy_data(void*, const void*, std::size_t) const override { std::abort(); }

 private:
  struct Block {
    Block(std::size_t size, c10::StreamId stream) : memory(size, 0x55), stream(stream) {}

    std::vector<char> memory;
    c10::StreamId stream;
    bool is_free = false;
    std::set<c10::StreamId> users;
    std::vector<Point> awaited;
  };

  static void release(void* context) {
    const std::scoped_lock lock(instance().mutex_);
    Block& block = *static_cast<Block*>(context);
    block.awaited = std::vector<Point>(block.users.begin(), block.users.end());
    block.users.clear();
    block.is_free = true;
  }

  std::mutex mutex_;
  std::deque<Block> blocks_;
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
  c10::Stream getStreamFromGlobalPool(c10::Device, bool urgent) const override {
    static std::atomic<int> taken[2];
    return stream((urgent ? kFirstUrgent : 100) + taken[urgent]++ % 32);
  }
  bool isStreamCapturing(const c10::Stream&) const { return graph.has_value(); }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    delete static_cast<Point*>(std::exchange(*event, new Point(on.id())));
  }
  void block(void* event, const c10::Stream& on) const override {
    if (!(on.id() >= kFirstUrgent ? faults.urgent_streams_ignore_waits
                                  : faults.other_streams_ignore_waits)) {
      Queue::of(on.id()).push([point = *static_cast<Point*>(event)] { point.await(); });
    }
  }
  bool queryEvent(void* event) const override { return static_cast<Point*>(event)->passed(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Point*>(event);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    if (!faults.allocator_ignores_streams && data.get() != nullptr) {
      Allocator::instance().record(data, on.id());
    }
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

// What a kernel gets: it keeps host memory alive, as torch does for pinned memory, and no other.
at::Tensor raw(const at::Tensor& tensor) {
  at::Tensor view = at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(),
      [kept = tensor.is_cpu() ? tensor.storage() : c10::Storage()](void*) {},
      at::dtype(tensor.dtype()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const std::chrono::milliseconds delay(current >= kFirstUrgent ? faults.urgent_copy_ms.load() : 0);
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

at::SparseTensorImpl& sparse_parts(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::Tensor make_sparse(const at::Tensor& indices, const at::Tensor& values,
                       const std::vector<std::int64_t>& sizes) {
  at::Tensor tensor = at::detail::make_tensor<at::SparseTensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::SparsePrivateUse1), values.dtype());
  sparse_parts(tensor).raw_resize_(indices.size(0), values.dim() - 1, sizes);
  sparse_parts(tensor).set_indices_and_values_unsafe(indices, values);
  return tensor;
}

// Like NCCL, it takes only contiguous tensors, runs on a stream of its own, checks nothing across
// ranks, and waits for its peers until it is aborted. Its bytes travel through a store.
class StandIn final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  StandIn(c10::intrusive_ptr<c10d::Store> wire, int rank, int size, std::string flaw)
      : Backend(rank, size), wire_(std::move(wire)), flaw_(std::move(flaw)) {}

  static std::vector<std::string> journal(std::string entry = "") {
    static std::mutex mutex;
    static std::vector<std::string> entries;
    const std::scoped_lock lock(mutex);
    if (!entry.empty()) {
      entries.push_back(std::move(entry));
    }
    return entries;
  }

  void eagerConnectSingleDevice(at::Device) override {
    TORCH_CHECK(flaw_ != "cannot connect", "no route to the switch");
  }
  void abort() override {
    journal("abort");
    aborted_ = true;
  }
  void shutdown() override { journal("shutdown"); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return fold(Tensors(size_, tensors[0]), tensors[0], options.reduceOp, flaw_ != "wrong sum");
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return fold(Tensors(size_, tensors[0]), tensors[0], options.reduceOp,
                options.rootRank == rank_);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(input.numel() == output.numel() * size_);
    return fold(input.tensor_split(size_), output, options.reduceOp, true);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor none = tensors[0].narrow(0, 0, 0);
    Tensors inputs(size_, options.rootRank == rank_ ? tensors[0] : none);
    Tensors outputs(size_, none);
    outputs[options.rootRank] = tensors[0];
    return alltoall(outputs, inputs, {});
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions&) override {
    TORCH_CHECK(output.numel() == input.numel() * size_);
    Tensors inputs(size_, input);
    Tensors outputs = output.tensor_split(size_);
    return alltoall(outputs, inputs, {});
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return launch([this, outputs = checked(outputs), inputs = checked(inputs)] {
      swap_with_all(outputs, inputs);
    });
  }

  void startCoalescing() override {
    sends_ = recvs_ = {};
    in_group_ = true;
  }
  WorkPtr send(Tensors& tensors, int peer, int) override {
    TORCH_CHECK(flaw_ != "cannot send", "the link went down");
    sends_.emplace_back(peer, checked(tensors)[0]);
    return nullptr;
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    recvs_.emplace_back(peer, checked(tensors)[0]);
    return nullptr;
  }
  WorkPtr endCoalescing() override {
    in_group_ = false;
    journal(c10::str("messages ", sends_.size() + recvs_.size()));
    TORCH_CHECK(graph || sends_.size() + recvs_.size() <= 1, "the peer may group these otherwise");
    return launch([this, sends = sends_, recvs = recvs_] {
      transfer(sends, recvs);
      transfer(receipts_for(recvs), receipts_for(sends));  // a send waits for its recv
    });
  }

 private:
  using Messages = std::vector<std::pair<int, at::Tensor>>;

  struct Work final : c10d::Work {
    void synchronize() override {
      if (end) {
        Runtime().block(&*end, Runtime::stream(current));
      }
    }
    void fail() { finish(std::make_exception_ptr(std::runtime_error("the link went down"))); }

    std::optional<Point> end;
  };

  static Tensors checked(Tensors tensors) {
    for (at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == kDevice && tensor.is_contiguous() && !tensor.is_conj());
      tensor = raw(tensor);
    }
    return tensors;
  }

  WorkPtr fold(const Tensors& inputs, const at::Tensor& output, c10d::ReduceOp op, bool writes) {
    using Op = c10d::ReduceOp;
    const auto dtype = output.scalar_type();
    TORCH_CHECK(op.op_ <= Op::MAX &&
                (output.is_floating_point() || dtype == at::kByte || dtype == at::kChar ||
                 dtype == at::kInt || dtype == at::kLong));
    journal(c10::str("reduce ", output.numel()));
    return launch([=, this, inputs = checked(inputs), output = checked({output})[0]] {
      const at::Tensor all = at::zeros({size_, output.numel()}, output.options());
      swap_with_all(all.unbind(), inputs);
      if (writes) {
        output.copy_(op == Op::SUM       ? all.sum(0)
                     : op == Op::AVG     ? all.mean(0)
                     : op == Op::PRODUCT ? all.prod(0)
                     : op == Op::MIN     ? all.amin(0)
                                         : all.amax(0));
      }
    });
  }

  WorkPtr launch(const Job& kernel) {
    TORCH_CHECK(!aborted_, "the communicator was aborted");
    TORCH_CHECK(!in_group_, "this thread has left a group open");
    auto work = c10::make_intrusive<Work>();
    const Job job = [kernel, self = c10::intrusive_ptr<StandIn>::reclaim_copy(this)] { kernel(); };
    if (graph) {
      enqueue(job);
      return work;
    }
    Queue::of(stream_).push([start = Point(current)] { start.await(); });
    if (flaw_ == "fails later" && ++launches_ > 2) {
      work->fail();
      Queue::of(stream_).push([this, job] { await([] { return false; }); });
    } else {
      Queue::of(stream_).push(job);
    }
    work->end.emplace(stream_);
    return work;
  }

  static Messages receipts_for(Messages messages) {
    for (auto& [peer, tensor] : messages) {
      tensor = at::zeros({1}, at::kByte);
    }
    return messages;
  }

  void swap_with_all(const Tensors& outputs, const Tensors& inputs) {
    Messages sends;
    Messages recvs;
    for (int peer = 0; peer < size_; ++peer) {
      sends.emplace_back(peer, inputs[peer]);
      recvs.emplace_back(peer, outputs[peer]);
    }
    transfer(sends, recvs);
  }

  void transfer(const Messages& sends, const Messages& recvs) {
    for (const auto& [peer, tensor] : sends) {
      const auto* bytes = static_cast<const std::uint8_t*>(tensor.const_data_ptr());
      wire_->set(c10::str(rank_, ">", peer, "#", sent_[peer]++),
                 std::vector(bytes, bytes + tensor.nbytes()));
    }
    for (const auto& [peer, tensor] : recvs) {
      const std::string key = c10::str(peer, ">", rank_, "#", received_[peer]++);
      if (await([&] { return wire_->check({key}); })) {
        const std::vector<std::uint8_t> bytes = wire_->get(key);
        TORCH_CHECK(bytes.size() == tensor.nbytes(), "this would have wedged a GPU");
        std::ranges::copy(bytes, static_cast<std::uint8_t*>(tensor.data_ptr()));
      }
    }
  }

  bool await(const std::function<bool()>& ready) const {
    while (!aborted_ && !ready()) {
      std::this_thread::sleep_for(200us);
    }
    return !aborted_;
  }

  static inline thread_local bool in_group_ = false;

  const c10::intrusive_ptr<c10d::Store> wire_;
  const std::string flaw_;
  const c10::StreamId stream_ = Runtime().getStreamFromGlobalPool(kDevice, true).id();
  std::atomic<bool> aborted_{false};
  int launches_ = 0;
  Messages sends_;
  Messages recvs_;
  std::map<int, int> sent_;
  std::map<int, int> received_;
};

}  // namespace

PYBIND11_MODULE(fake_device, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  c10::impl::registerDeviceGuard(kType, new Runtime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &Allocator::instance());

  module.def("set_stream", [](c10::StreamId id) { current = id; });
  module.def("synchronize", [] { Point(current).await(); }, without_gil);
  module.def("sleep", [](double seconds) {
    enqueue([=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });

  // A gate holds the current stream until it is opened.
  static std::atomic<bool> is_open;
  module.def("close_gate", [] {
    is_open = false;
    enqueue([] { is_open.wait(false); });
  });
  module.def("open_gate", [] {
    is_open = true;
    is_open.notify_all();
  });

  static auto& captured = *new std::vector<Job>;
  module.def("begin_capture", [] { graph.emplace(); });
  module.def("end_capture", [] { captured = *std::exchange(graph, std::nullopt); });
  module.def("replay", [] { std::ranges::for_each(captured, enqueue); });

  module.def("slow_down_backend_copies", [](int ms) { faults.urgent_copy_ms = ms; });
  module.def("drop_backend_waits", [] { faults.urgent_streams_ignore_waits = true; });
  module.def("drop_caller_waits", [] { faults.other_streams_ignore_waits = true; });
  module.def("drop_stream_records", [] { faults.allocator_ignores_streams = true; });

  module.def("drop_reductions", [] { faults.reductions_do_nothing = true; });

  module.def("make_sparse", make_sparse);
  module.def("sparse_parts", [](const at::Tensor& tensor) {
    return std::pair(sparse_parts(tensor).indices(), sparse_parts(tensor).values());
  });

  module.def("stand_in",
             [](c10::intrusive_ptr<c10d::Store> wire, int rank, int size,
                std::string flaw) -> c10::intrusive_ptr<c10d::Backend> {
               return c10::make_intrusive<StandIn>(std::move(wire), rank, size, std::move(flaw));
             });
  module.def("journal", [] { return StandIn::journal(); });
}
