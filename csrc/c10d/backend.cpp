// The life of a backend, and the one path of its calls.
#include "c10d/backend.h"

#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "c10d/live_groups.h"
#include "tensors/batch_work.h"
#include "tensors/cpu_calls.h"
#include "tensors/cpu_engines.h"
#include "tensors/interpreter.h"
#include "tensors/torch_store.h"

namespace ucc_safe {
namespace {

constexpr int kShrinkAbort = 1;  // dist.SHRINK_ABORT

// As for Gloo, a group's timeout of zero means none.
Seconds seconds_of(std::chrono::milliseconds timeout) {
  return timeout > 0ms ? Seconds(timeout) : kForever;
}

std::chrono::milliseconds milliseconds_of(Seconds timeout) {
  return timeout == kForever ? 0ms : std::chrono::round<std::chrono::milliseconds>(timeout);
}

std::shared_ptr<Group> open_group_on(const StorePtr& store, Charter charter) {
  charter.timeout = seconds_of(milliseconds_of(charter.timeout));
  charter.store = std::make_shared<TorchStore>(store);
  return open_group(std::move(charter));
}

}  // namespace

Backend::Backend(StorePtr store, Charter charter, VendorOptions vendor_options)
    : BackendBase(charter.party.rank, charter.party.size()),
      is_world_(charter.is_world),
      world_size_(charter.world_size),
      timeout_(milliseconds_of(charter.timeout)),
      group_(open_group_on(store, std::move(charter))),
      device_(group_, store, std::move(vendor_options)),
      store_(std::move(store)) {
  if (const auto job = group_->job()) {
    carries_cpu_tensors_ = names_cpu_engine(job->settings());
  }
  init();
}

// In a forked child, the DeviceDispatch leaks the group.
Backend::~Backend() {
  device_.close([] {});
  group_->close("", [] {});
}

void Backend::shutdown() {
  python::note_failure_known();
  python::translate_errors([&] {
    device_.close(python::check_signals);
    group_->close(python::departure_remark(), python::check_signals);
  });
  // A FileStore removes its file only when the last reference goes.
  const std::scoped_lock lock(mutex_);
  store_.reset();
}

void Backend::abort() {
  python::note_failure_known();
  device_.abort();
}

Request Backend::request_for(Timing timing, int tag) {
  // torch tells us the description only after the group is made.
  std::call_once(named_, [&] {
    if (!getGroupDesc().empty() && getGroupDesc() != "undefined") {
      group_->rename(getGroupDesc());
    }
  });
  return {seconds_of(timing.timeout > 0ms ? timing.timeout : timeout_.load()),
          timing.async || coalescing_, tag};
}

WorkPtr Backend::post(Step step, Timing timing, int tag) {
  TORCH_CHECK_VALUE(tag >= 0, Argument{step.signature.kind, "tag"}, " is ", tag,
                    ", but must not be negative");
  Steps steps;
  steps.push_back(std::move(step));
  return post(std::move(steps), timing, tag);
}

WorkPtr Backend::post(Steps steps, Timing timing, int tag) {
  const Request request = request_for(timing, tag);
  WorkPtr work = python::translate_errors([&] {
    if (steps.front().signature.kind == CallKind::Barrier && device_.is_open()) {
      return device_.post_barrier(request);
    }
    const auto on_cpu = [](const Step& step) { return step.signature.device == DeviceKind::Cpu; };
    return std::ranges::all_of(steps, on_cpu) ? post_on_cpu(std::move(steps), request)
                                              : device_.post(std::move(steps), request);
  });
  if (coalescing_ && work) {
    const std::scoped_lock lock(mutex_);
    batch_.push_back(work);
  }
  return work;
}

WorkPtr Backend::post_on_cpu(Steps steps, const Request& request) {
  const CallKind kind = steps.front().signature.kind;
  TORCH_CHECK_VALUE(carries_cpu_tensors_ || kind == CallKind::Barrier, call_name(kind),
                    ": UCC_SAFE_ENGINES names no engine for CPU tensors; add shm, ucc or gloo");
  auto custody = request.async ? std::make_unique<Custody>(steps) : nullptr;
  const TensorCallPtr call = is_message(kind)
                                 ? make_cpu_message(std::move(steps.front()), request.tag)
                                 : make_cpu_collective(std::move(steps), rank_, size_);
  call->set_custody(std::move(custody));
  return start_call(group_, call, request);
}

// Calls never wait for each other's posting, so a batch only collects them.
void Backend::startCoalescing() {
  coalescing_ = true;
  device_.start_batch();
}

WorkPtr Backend::endCoalescing() {
  const std::scoped_lock lock(mutex_);
  coalescing_ = false;
  device_.end_batch();
  return c10::make_intrusive<BatchWork>(std::exchange(batch_, {}));
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  eager_device_ = device;
  python::translate_errors([&] { device_.connect(device, request_for({}, 0).timeout); });
}

c10::intrusive_ptr<c10d::Backend> Backend::vendor_backend() {
  return python::translate_errors(
      [&] { return device_.vendor_backend(true, request_for({}, 0).timeout); });
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  return python::translate_errors(
      [&] { return device_.vendor_backend(false, request_for({}, 0).timeout)->getMemAllocator(); });
}

bool Backend::supportsTensorAlloc(c10::DeviceIndex index) {
  const auto vendor = device_.connected_backend(index);
  return vendor && vendor->supportsTensorAlloc(index);
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  return vendor_backend()->allocateTensor(size, options);
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<BackendOptions>(timeout_.load());
  options->group_name = getGroupUid();
  options->global_ranks_in_group.assign(group_->party().ranks.begin(), group_->party().ranks.end());
  return options;
}

c10d::ErrorType Backend::getError() {
  const auto failure = python::translate_errors([&] { return group_->status().failure; });
  if (!failure) {
    return c10d::ErrorType::SUCCESS;
  }
  return failure->kind == Failure::Kind::Timeout ? c10d::ErrorType::TIMEOUT
         : failure->kind == Failure::Kind::Peer  ? c10d::ErrorType::REMOTE_ERROR
                                                 : c10d::ErrorType::COMM_ERROR;
}

// For a new group of some of this one's members, among them this rank.
Charter Backend::charter_for(const std::vector<int>& ranks, const Options* options) const {
  Charter charter;
  charter.party.rank = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
  charter.timeout = seconds_of(options != nullptr ? options->timeout : timeout_.load());
  charter.world_size = world_size_;
  charter.job = python::translate_errors([&] { return group_->job(); });
  TORCH_CHECK_VALUE(charter.job || size_ == 1, "group \"", group_->party().name,
                    "\" has been destroyed");
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_ && std::ranges::count(ranks, rank) == 1, "rank ",
                      rank, " is named twice, or is out of range for a group of ", size_);
    charter.party.ranks.push_back(group_->party().ranks[rank]);
    charter.members.push_back(charter.job ? group_->members()[rank] : 0);
  }
  return charter;
}

// torch connects a group that it makes itself to its `device_id`, but leaves that to us here.
c10::intrusive_ptr<Backend> Backend::make_child(const StorePtr& store, Charter charter,
                                                const c10::intrusive_ptr<Options>& options) {
  const bool is_for_vendor = options && options->backend == "nccl";
  auto child = c10::make_intrusive<Backend>(store, std::move(charter),
                                            is_for_vendor ? options : device_.options());
  if (eager_device_) {
    child->eager_device_ = eager_device_;
    python::translate_errors(
        [&] { child->device_.connect(*eager_device_, seconds_of(child->timeout_)); });
  }
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const StorePtr& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (!contains(ranks, rank_)) {
    return nullptr;
  }
  std::unique_lock lock(mutex_);
  if (auto same = last_split_.lock(); same && last_split_store_.lock() == store) {
    return same;
  }
  lock.unlock();
  Charter charter = charter_for(ranks, options.get());
  charter.party.name = options ? options->group_name : "split";
  // The splits of one call may share a name, and so a store.
  auto own_store = c10::make_intrusive<c10d::PrefixStore>(cat("split", ranks.front()), store);
  auto child = make_child(own_store, std::move(charter), options);
  lock.lock();
  last_split_store_ = store;
  last_split_ = c10::intrusive_ptr<c10d::Backend>(child);
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<std::int64_t>& excluded,
                                                  int flags,
                                                  const c10::intrusive_ptr<Options>& options) {
  TORCH_CHECK_VALUE(!contains(excluded, rank_), "an excluded rank must not call shrink_group");
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, [&](int rank) { return contains(excluded, rank); });
  Charter charter = charter_for(ranks, options.get());
  charter.party.name = group_->party().name + ":shrunk";
  if ((flags & kShrinkAbort) != 0) {
    group_->fail(
        group_->status().failure.value_or(Failure{Failure::Kind::Aborted,
                                                  {group_->party().own_global_rank()},
                                                  "the group was aborted in order to shrink it"}));
  }
  if (is_world_ && charter.job) {
    charter.is_world = true;
    charter.world_size = charter.party.size();
    std::iota(charter.party.ranks.begin(), charter.party.ranks.end(), 0);
    charter.job->set_world(charter.members);
  }
  std::unique_lock lock(mutex_);
  auto store = c10::make_intrusive<c10d::PrefixStore>("shrunk", store_);
  lock.unlock();
  try {
    return make_child(store, charter, options);
  } catch (...) {
    if (charter.is_world) {
      charter.job->set_world(group_->members());
    }
    throw;
  }
}

}  // namespace ucc_safe
