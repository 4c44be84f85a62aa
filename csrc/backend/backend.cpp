// The life of a backend, and the one path of its calls.
#include "backend/backend.h"

#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/cpu_calls.h"
#include "backend/live_groups.h"
#include "backend/python.h"
#include "backend/torch_store.h"
#include "engines/factory.h"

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

}  // namespace

Backend::Backend(StorePtr store, Charter charter)
    : BackendBase(charter.party.rank, charter.party.size()),
      is_world_(charter.is_world),
      world_size_(charter.world_size),
      timeout_(milliseconds_of(charter.timeout)),
      store_(std::move(store)) {
  charter.timeout = seconds_of(timeout_);
  charter.store = std::make_shared<TorchStore>(store_);
  group_ = open_group(std::move(charter));
  if (const auto job = group_->job()) {
    carries_cpu_tensors_ = names_cpu_engine(job->settings());
  }
  init();
}

Backend::~Backend() {
  if (group_->forked()) {
    leak(std::move(group_));
  } else {
    device_.close([] {});
    group_->close("", [] {});
  }
}

void Backend::shutdown() {
  python::translate_errors([&] {
    device_.close(python::check_signals);
    group_->close(python::departure_remark(), python::check_signals);
  });
  // A FileStore removes its file only when the last reference goes.
  const std::scoped_lock lock(mutex_);
  store_.reset();
}

TensorCallPtr Backend::make_call(Steps steps, int tag) {
  const Signature& signature = steps.front().signature;
  const auto on_cpu = [](const Step& step) { return step.signature.device == DeviceKind::Cpu; };
  if (!std::ranges::all_of(steps, on_cpu)) {
    std::unique_lock lock(mutex_);
    const StorePtr store = store_;
    lock.unlock();
    return python::translate_errors(
        [&] { return device_.make_call(std::move(steps), tag, group_, store); });
  }
  TORCH_CHECK_VALUE(carries_cpu_tensors_ || signature.kind == CallKind::Barrier,
                    call_name(signature.kind),
                    ": UCC_SAFE_ENGINES names no engine for CPU tensors; add shm, ucc or gloo");
  if (is_message(signature.kind)) {
    return make_cpu_message(std::move(steps.front()), tag);
  }
  return make_cpu_collective(std::move(steps), rank_, size_);
}

Backend::WorkPtr Backend::post(Step step, Timing timing, int tag) {
  TORCH_CHECK_VALUE(tag >= 0, Argument{step.signature.kind, "tag"}, " is ", tag,
                    ", but must not be negative");
  Steps steps;
  steps.push_back(std::move(step));
  return post(std::move(steps), timing, tag);
}

Backend::WorkPtr Backend::post(Steps steps, Timing timing, int tag) {
  auto custody = timing.async || coalescing_ ? std::make_unique<Custody>(steps) : nullptr;
  const TensorCallPtr call = make_call(std::move(steps), tag);
  call->set_custody(std::move(custody));
  return post(call, timing);
}

Backend::WorkPtr Backend::post(const TensorCallPtr& call, Timing timing) {
  // torch tells us the description only after the group is made.
  std::call_once(named_, [&] {
    if (!getGroupDesc().empty() && getGroupDesc() != "undefined") {
      group_->rename(getGroupDesc());
    }
  });
  call->timeout = seconds_of(timing.timeout > 0ms ? timing.timeout : timeout_.load());
  auto work = c10::make_intrusive<Work>(group_, call);
  if (call->done()) {  // captured in a graph
    call->publish();
    return work;
  }
  if (!timing.async && !coalescing_) {
    python::translate_errors([&] { group_->run(call, python::check_signals); });
    work->wait(kNoTimeout);
    // Null, as from NCCL, saves a microsecond in Python. In this mode torch would wait on it.
    return c10d::allow_inflight_collective_as_graph_input() ? work : nullptr;
  }
  python::translate_errors([&] { group_->submit(call); });
  if (coalescing_) {
    const std::scoped_lock lock(mutex_);
    batch_.push_back(call);
  }
  return work;
}

// Calls never wait for each other's posting, so a batch only collects them.
void Backend::startCoalescing() {
  coalescing_ = true;
  device_.start_batch();
}

Backend::WorkPtr Backend::endCoalescing() {
  const std::scoped_lock lock(mutex_);
  coalescing_ = false;
  device_.end_batch();
  return c10::make_intrusive<Work>(group_, std::exchange(batch_, {}));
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
  auto child = c10::make_intrusive<Backend>(own_store, std::move(charter));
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
    return c10::make_intrusive<Backend>(store, charter);
  } catch (...) {
    if (charter.is_world) {
      charter.job->set_world(group_->members());
    }
    throw;
  }
}

}  // namespace ucc_safe
