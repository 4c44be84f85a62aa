#include "device/device_context.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "common/doorbell.h"
#include "tensors/callback_executor.h"
#include "tensors/interpreter.h"
#include "tensors/torch_store.h"

namespace ucc_safe {
namespace {

// A rank may exit after doing its part, and a lost rank often shows first as an NCCL error.
constexpr Seconds kGraceForKernels = 500ms;
// After a mismatch, all ranks have launched the calls before it, so those should finish.
constexpr Seconds kGraceAfterMismatch = 5s;
constexpr Seconds kVendorTimeout = 2s;

std::atomic<bool> always_keeps_gpu{false};

bool keeps_gpu_in(const Group& group) {
  const auto job = group.job();
  return job && (job->settings().keep_gpu || always_keeps_gpu);
}

}  // namespace

void keep_gpu_from_now_on() { always_keeps_gpu = true; }

void raise_if_failed(const Call& call) {
  if (call.done() && call.failure()) {
    throw Error(*call.failure());
  }
}

DeviceContext::DeviceContext(std::shared_ptr<Group> group, c10::Device device,
                             const StorePtr& store, VendorOptions options)
    : group_(std::move(group)),
      device_(device),
      options_(std::move(options)),
      keeps_gpu_(keeps_gpu_in(*group_)),
      stream_(device, python::wants_high_priority(options_)),
      barrier_stream_(device),
      has_gates_(group_info().size() > 1 && Gate::is_supported(barrier_stream_)),
      store_(std::make_shared<TorchStore>(c10::make_intrusive<c10d::PrefixStore>("device", store))),
      launch_state_(has_gates_),
      pending_(group_info()),
      engines_(group_, device, [this] { return make_vendor(group_info().ranks, false); }) {}

std::shared_ptr<Store> DeviceContext::store() const {
  const std::scoped_lock lock(mutex_);
  if (!store_) {
    throw Error(pending_.failure().value_or(group_->destroyed()));
  }
  return store_;
}

std::shared_ptr<VendorBackend> DeviceContext::make_vendor(const std::vector<int>& ranks,
                                                          bool is_pair) {
  const std::string suffix = is_pair ? cat(":", ranks[0], "->", ranks[1]) : "";
  const auto checksummed =
      c10::make_intrusive<ChecksummedStore>(store(), group_->id(), "vendor" + suffix);
  const int rank = index_of(ranks, group_info().own_global_rank());
  auto vendor = std::make_shared<VendorBackend>(
      python::make_vendor_backend(checksummed, {group_info().name + suffix, rank, ranks, device_,
                                                options_, is_pair, keeps_gpu_}),
      checksummed, device_);
  const std::scoped_lock lock(mutex_);
  if (!store_) {
    checksummed->close();  // so that it cannot connect
  }
  return vendors_.emplace_back(std::move(vendor));
}

PairCommunicator& DeviceContext::pair(CallKind kind, int peer) {
  const std::scoped_lock lock(mutex_);
  auto& pair = pairs_[{kind, peer}];
  if (!pair) {
    pair = std::make_shared<PairCommunicator>(*this, kind, peer);
  }
  return *pair;
}

void DeviceContext::run(const CallPtr& call) {
  group_->run(call, python::check_signals);
  raise_if_failed(*call);
}

void DeviceContext::wait_until(const std::function<bool()>& done) {
  try {
    poll_until(done, python::check_signals);
  } catch (const Interrupted& interrupted) {
    group_->interrupt(interrupted.remark);
    throw;
  }
}

Failure DeviceContext::fail(const std::exception& error) {
  Stopwatch waited;
  poll_until([&] { return group_->status().failure || waited.elapsed() > kDiagnosisTime; }, [] {});
  const Failure cause =
      group_->status().failure.value_or(failure_on(group_info().own_global_rank(), error));
  group_->fail(cause);
  return cause;
}

void DeviceContext::poll() try {
  group_->poll_requests(false);
  if (!may_have_kernels()) {
    return;
  }
  std::unique_lock lock(mutex_);
  const auto vendors = vendors_;
  lock.unlock();
  std::ranges::for_each(vendors, &VendorBackend::check_health);
  if (auto finished = pending_.retire(); !finished.empty()) {
    // Their tensors may want the GIL, for which this thread must not wait.
    CallbackExecutor::instance().post({[finished = std::move(finished), device = device_] {
      dedicate_thread_to(device);
      std::ranges::for_each(finished, &PendingWork::release_tensors);
    }});
  }
} catch (const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  device_error_ = device_error_.empty() ? first_line(error) : device_error_;
}

std::optional<Failure> DeviceContext::find_failure() {
  std::optional<Failure> failure = group_->status().failure;
  if (const std::scoped_lock lock(mutex_); !failure && !device_error_.empty()) {
    const int self = group_info().own_global_rank();
    failure = {
        Failure::Kind::Other, {self}, cat(device_, " failed on rank ", self, ": ", device_error_)};
  }
  if (!failure) {
    return pending_.find_timeout(device_);
  }
  has_failed = true;
  if (!since_failure_) {
    since_failure_.emplace();
  }
  const bool may_finish = failure->kind == Failure::Kind::Mismatch &&
                          std::ranges::all_of(pending_.contents(), &PendingWork::is_checked);
  const Seconds grace = may_finish && !pending_.empty() ? kGraceAfterMismatch : kGraceForKernels;
  return !may_have_kernels() || since_failure_->elapsed() >= grace ? failure : std::nullopt;
}

void DeviceContext::end_communicators(bool healthy) {
  const std::scoped_lock lock(mutex_);
  store_.reset();
  for (const auto& vendor : vendors_) {
    vendor->end_in_background(healthy);
  }
}

bool DeviceContext::communicators_have_ended() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(vendors_, &VendorBackend::has_ended) &&
         std::ranges::all_of(pairs_, [](const auto& entry) { return entry.second->is_idle(); });
}

void DeviceContext::open_gates() {
  launch_state_.gate.open_all();
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, pair] : pairs_) {
    pair->open_gate();
  }
}

bool DeviceContext::has_only_unneeded_messages() const {
  const auto works = pending_.contents();
  return !works.empty() && std::ranges::none_of(works, [](const auto& work) {
    return !is_message(work->kind()) || work->is_awaited || work->is_checked();
  });
}

// An unmatched message that nothing depends on may end, by its timeout or because its peer is
// leaving too, without harm to the GPU.
void DeviceContext::drain(const CancelCheck& cancel_check) {
  poll_until(
      [&] {
        const bool is_overdue = group_->has_given_up();
        if (is_overdue && !has_failed && has_only_unneeded_messages()) {
          group_->fail(group_->destroyed());
        }
        const bool is_drained = pending_.empty() && (deferred_messages == 0 || is_overdue);
        return !is_watched || (is_drained && !group_->status().failure);
      },
      cancel_check);
}

void DeviceContext::close(const CancelCheck& cancel_check) {
  if (is_closed_.exchange(true)) {
    return;
  }
  std::exception_ptr interrupted;
  try {
    drain(cancel_check);
  } catch (const Interrupted& signal) {
    interrupted = std::current_exception();
    group_->interrupt(signal.remark);
    drain([] {});
  }
  group_->set_direct_path(nullptr);
  if (!pending_.failure()) {
    has_untracked_kernels = false;
    pending_.fail(group_->destroyed());
    end_communicators(true);
  }
  is_watched = false;
  Stopwatch waited;
  poll_until(
      [&] {
        return may_have_kernels() || communicators_have_ended() ||
               waited.elapsed() > kVendorTimeout;
      },
      cancel_check);
  if (interrupted) {
    std::rethrow_exception(interrupted);
  }
}

}  // namespace ucc_safe
