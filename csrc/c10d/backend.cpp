// The backend's lifetime, and the path that all its calls take.
#include "c10d/backend.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "bootstrap/quorum.h"
#include "c10d/live_groups.h"
#include "tensors/batch_work.h"
#include "tensors/cpu_calls.h"
#include "tensors/interpreter.h"
#include "tensors/nonfinite.h"
#include "tensors/param_comms.h"
#include "tensors/profiler.h"
#include "tensors/torch_store.h"

namespace ucc_safe {
namespace {

constexpr int kShrinkAbort = 1;           // dist.SHRINK_ABORT
constexpr Seconds kMaxWaitForTurn = 60s;  // the earlier callback may be waiting for this one

// As for Gloo, a group's timeout of zero means none.
Seconds seconds_of(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout >= 0ms, "timeout must not be negative, but is ",
                    Seconds(timeout).count(), " s");
  return timeout > 0ms ? Seconds(timeout) : kForever;
}

std::chrono::milliseconds milliseconds_of(Seconds timeout) {
  return timeout == kForever ? 0ms : std::chrono::round<std::chrono::milliseconds>(timeout);
}

std::chrono::milliseconds capped(std::chrono::milliseconds timeout, const Settings& settings) {
  const Seconds cap = std::max<Seconds>(settings.timeout, 1ms);
  return cap < std::min<Seconds>(seconds_of(timeout), std::chrono::years(100))
             ? milliseconds_of(cap)
             : timeout;
}

std::shared_ptr<Group> open_group_on(const StorePtr& store, GroupOptions group_options,
                                     std::chrono::milliseconds timeout) {
  group_options.timeout = seconds_of(timeout);
  group_options.store = std::make_shared<TorchStore>(store);
  try {
    return open_group(group_options);
  } catch (...) {
    if (group_options.job && !group_options.is_world) {
      Monitor::of(group_options.job)
          ->activity()
          ->note_failed_creation(group_options.group_info.name);
    }
    throw;
  }
}

// Programs match on Gloo's message for this failure, so it is appended to ours.
std::string gloo_message(const Failure& failure, const GroupInfo& group_info, bool wait_all_ranks) {
  if (group_info.rank != 0) {
    return cat("Rank ", group_info.rank,
               " successfully reached monitoredBarrier, but received errors "
               "while waiting for send/recv from rank 0");
  }
  std::vector<std::string> culprits;
  for (int rank = 1; rank < group_info.size() && (wait_all_ranks || culprits.empty()); ++rank) {
    if (contains(failure.ranks, group_info.ranks[rank])) {
      culprits.push_back(std::to_string(rank));
    }
  }
  return culprits.empty() ? "Rank 0 failed to pass monitoredBarrier"
                          : cat(wait_all_ranks ? "Ranks " : "Rank ", join(culprits, ", "),
                                " failed to pass monitoredBarrier");
}

}  // namespace

Backend::Backend(StorePtr store, GroupOptions group_options, VendorOptions vendor_options)
    : Collectives(group_options.group_info),
      settings_(group_options.job ? group_options.job->settings() : read_settings()),
      is_world_(group_options.is_world),
      is_side_(group_options.is_side),
      world_size_(group_options.world_size),
      timeout_(capped(milliseconds_of(group_options.timeout), settings_)),
      group_(open_group_on(store, std::move(group_options), timeout_)),
      device_(group_, store, std::move(vendor_options)),
      store_(std::move(store)) {
  init();
}

// In a forked child, the DeviceDispatch leaks the group.
Backend::~Backend() {
  failure_hooks_->stop_watching();
  group_->begin_close(true);  // Ctrl-C could not end a longer wait
  device_.close([] {});
  group_->close("", [] {});
  release_store();
}

void Backend::shutdown() {
  python::note_failure_known();
  python::translate_errors([&] {
    FailureHooks::run_due();
    failure_hooks_->stop_watching();
    const std::string remark = python::exception_remark();
    group_->begin_close(!remark.empty());
    device_.close(python::check_signals);
    group_->close(remark, python::check_signals);
  });
  release_store();
}

// A FileStore removes its file when the last reference goes, even in a forked child.
void Backend::release_store() {
  if (group_->forked()) {
    return leak(std::make_shared<StorePtr>(std::move(store_)));
  }
  const std::scoped_lock lock(mutex_);
  store_.reset();
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  timeout_ = capped(timeout, settings_);
}

void Backend::abort() {
  python::note_failure_known();
  group_->abort(python::exception_remark());
}

// Returns the call's timeout. The first call also names the group, because torch sets the
// description only after creating it.
Seconds Backend::begin_call(Seconds timeout) {
  std::call_once(named_, [&] {
    if (!getGroupDesc().empty() && getGroupDesc() != "undefined") {
      group_->rename(getGroupDesc());
    }
  });
  return timeout > 0s ? timeout : seconds_of(timeout_);
}

WorkPtr Backend::submit(TensorOps&& ops, Request request) {
  request.timeout = begin_call(request.timeout);
  std::vector<WorkPtr>* const batch = own_batch();
  request.async = request.async || batch != nullptr;
  if (Signature& signature = ops.front().signature; signature.rank != Signature::kNoRank) {
    signature.rank = group_->group_info().ranks.at(signature.rank);
  }
  const TensorOps profiled = is_profiled() ? ops : TensorOps();
  const std::uint64_t launches = vendor_launches;
  WorkPtr work = python::translate_errors([&] { return dispatch(std::move(ops), request); });
  if (!profiled.empty() && vendor_launches == launches) {
    record_param_comms(profiled, group_->group_info(), getGroupUid(), getGroupDesc(),
                       work ? work->getSequencenumber() : group_->calls_made());
  }
  if (batch != nullptr && work) {
    batch->push_back(work);
  }
  return work;
}

WorkPtr Backend::dispatch(TensorOps&& ops, const Request& request) {
  const CallKind kind = ops.front().signature.kind;
  if (PendingFutures::depth() > 0 && !is_message(kind)) {
    await_turn(request.timeout);
  }
  // In a group of one, an in-place call leaves its tensor unchanged.
  if (size_ > 1 || !ops.front().reads_out || ops.front().factor != 1) {
    check_inputs_are_ready(ops, group_.get());
    bump_versions(ops, group_.get());
  }
  if (kind == CallKind::Barrier && device_.is_open()) {
    return device_.post_barrier(request);
  }
  const bool checks_finite =
      settings_.refuses_nonfinite && kind != CallKind::Barrier && !is_message(kind);
  const auto on_cpu = [](const TensorOp& tensor_op) {
    return tensor_op.signature.device == DeviceKind::Cpu;
  };
  if (std::ranges::all_of(ops, on_cpu)) {
    UCC_SAFE_CHECK_ARGUMENT(
        carries_cpu_tensors_ || kind == CallKind::Barrier, call_name(kind),
        ": UCC_SAFE_ENGINES names no engine for CPU tensors; add shm, ucc or gloo");
    return start_call(group_, make_cpu_call(std::move(ops), *group_, request, checks_finite),
                      request);
  }
  if (checks_finite && !device_.is_capturing() && !group_->status().failure) {
    check_finite_on_device(*group_, ops, request.timeout);
  }
  return device_.post(std::move(ops), request);
}

// Other ranks may run their callbacks in order, and would pair this call with another.
void Backend::await_turn(Seconds timeout) {
  const Seconds limit = std::min(timeout, kMaxWaitForTurn);
  if (!PendingFutures::await_turn(limit, python::check_signals)) {
    const int self = group_->group_info().own_global_rank();
    const Failure cause{
        Failure::Kind::Timeout,
        {self},
        cat("a future's callback on rank ", self, " cannot make a collective on group \"",
            group_->group_info().name,
            "\": the callback of an earlier call has not returned after ", limit.count(), " s")};
    group_->fail(cause);
    throw Error(cause);
  }
}

// Our ordinary barrier already names the missing ranks.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  python::translate_errors([&] {
    if (options.timeout == 0ms) {
      throw Error(Failure::Kind::Timeout, {},
                  cat("Rank ", rank_, " timed out in monitoredBarrier after 0 ms"));
    }
    const Request request{begin_call(options.timeout)};
    const TensorCallPtr call = make_cpu_call(TensorOps(1), *group_, request, false);
    start_call(group_, call, request);
    group_->wait(*call, kForever, python::check_signals);
    if (auto failure = call->failure()) {
      failure->message += "\n" + gloo_message(*failure, group_->group_info(), wait_all_ranks);
      throw Error(*failure);
    }
  });
}

// Submitting a call never waits for another call, so a batch only collects their Works.
void Backend::startCoalescing() {
  const std::scoped_lock lock(mutex_);
  batches_.try_emplace(std::this_thread::get_id());
  has_batches_ = true;
  device_.start_batch();
}

WorkPtr Backend::endCoalescing() {
  const std::scoped_lock lock(mutex_);
  auto batch = batches_.extract(std::this_thread::get_id());
  has_batches_ = !batches_.empty();
  device_.end_batch();
  return c10::make_intrusive<BatchWork>(batch ? std::move(batch.mapped()) : std::vector<WorkPtr>());
}

std::vector<WorkPtr>* Backend::own_batch() {
  if (!has_batches_) {
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  const auto found = batches_.find(std::this_thread::get_id());
  return found == batches_.end() ? nullptr : &found->second;
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cpu()) {
    return;
  }
  eager_device_ = device;
  python::translate_errors([&] { device_.connect(device, begin_call()); });
}

c10::intrusive_ptr<c10d::Backend> Backend::vendor_backend() {
  return python::translate_errors([&] { return device_.vendor_backend(true, begin_call()); });
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  return python::translate_errors(
      [&] { return device_.vendor_backend(false, begin_call())->getMemAllocator(); });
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
  options->global_ranks_in_group.assign(group_->group_info().ranks.begin(),
                                        group_->group_info().ranks.end());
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

// Options for a new group of `ranks`, which must include this rank.
GroupOptions Backend::options_for(const std::vector<int>& ranks, const Options* options) const {
  GroupOptions group_options;
  group_options.group_info.rank = index_of(ranks, rank_);
  group_options.timeout = seconds_of(options != nullptr ? options->timeout : timeout_.load());
  group_options.world_size = world_size_;
  group_options.is_side = is_side_;
  group_options.is_cancelled = group_->watch_for_end();
  group_options.job = python::translate_errors([&] { return group_->job(); });
  TORCH_CHECK_VALUE(group_options.job || size_ == 1, "group \"", group_->group_info().name,
                    "\" has been destroyed");
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_ && std::ranges::count(ranks, rank) == 1, "rank ",
                      rank, " is named twice, or is out of range for a group of ", size_);
    group_options.group_info.ranks.push_back(group_->group_info().ranks[rank]);
    group_options.job_ranks.push_back(group_options.job ? group_->job_ranks()[rank] : 0);
  }
  return group_options;
}

// torch connects the groups that it creates to `device_id`, but not those from a split or shrink.
c10::intrusive_ptr<Backend> Backend::make_child(const StorePtr& store, GroupOptions group_options,
                                                const c10::intrusive_ptr<Options>& options) {
  const bool is_for_vendor = options && options->backend == "nccl";
  auto child = c10::make_intrusive<Backend>(store, std::move(group_options),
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
  GroupOptions group_options = options_for(ranks, options.get());
  group_options.group_info.name = options ? options->group_name : "split";
  // The splits of one call may share a name, and so a store.
  auto own_store = c10::make_intrusive<c10d::PrefixStore>(cat("split", ranks.front()), store);
  auto child = make_child(own_store, std::move(group_options), options);
  lock.lock();
  last_split_store_ = store;
  last_split_ = c10::intrusive_ptr<c10d::Backend>(child);
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<std::int64_t>& excluded,
                                                  int flags,
                                                  const c10::intrusive_ptr<Options>& options) {
  TORCH_CHECK_VALUE(!contains(excluded, rank_), "an excluded rank must not call shrink_group");
  const auto ranks = filtered(indices(size_), [&](int rank) { return !contains(excluded, rank); });
  GroupOptions group_options = options_for(ranks, options.get());
  group_options.group_info.name = group_->group_info().name + ":shrunk";
  const auto cancel_check = [&] {
    python::check_signals();
    if (group_options.is_cancelled()) {
      throw cancellation(group_options.group_info);
    }
  };
  if (group_options.job) {
    python::translate_errors([&] {
      require_quorum(*group_options.job, group_->id(), group_->group_info(), group_->job_ranks(),
                     group_options.job_ranks, group_options.timeout, cancel_check);
    });
  }
  if ((flags & kShrinkAbort) != 0) {
    group_->fail(
        group_->status().failure.value_or(Failure{Failure::Kind::Aborted,
                                                  {group_->group_info().own_global_rank()},
                                                  "the group was aborted in order to shrink it"}));
  }
  if (is_world_ && group_options.job) {
    group_options.is_world = true;
    group_options.world_size = group_options.group_info.size();
    group_options.group_info.ranks = indices(ranks.size());
    group_options.job->set_world(group_options.job_ranks);
  }
  std::unique_lock lock(mutex_);
  auto store = c10::make_intrusive<c10d::PrefixStore>("shrunk", store_);
  lock.unlock();
  try {
    return make_child(store, group_options, options);
  } catch (...) {
    if (group_options.is_world) {
      group_options.job->set_world(group_->job_ranks());
    }
    throw;
  }
}

}  // namespace ucc_safe
