#include "c10d/reconfigurable_backend.h"

#ifdef C10D_BACKEND_HAS_RECONFIGURE

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "common/hash.h"
#include "tensors/batch_work.h"
#include "tensors/interpreter.h"

namespace ucc_safe {
namespace {

std::vector<std::string> in_rank_order(const c10d::ReconfigureOptions& options) {
  if (const auto* ordered = std::get_if<std::vector<std::string>>(&options.handles)) {
    return *ordered;
  }
  const auto& unordered = std::get<std::unordered_set<std::string>>(options.handles);
  std::vector<std::string> handles(unordered.begin(), unordered.end());
  std::ranges::sort(handles);
  return handles;
}

}  // namespace

ReconfigurableBackend::ReconfigurableBackend(StorePtr store, GroupOptions group_options,
                                             VendorOptions vendor_options)
    : Collectives(group_options.group_info),
      store_(std::move(store)),
      group_options_(std::move(group_options)),
      vendor_options_(std::move(vendor_options)),
      handle_(cat("ucc_safe/1/", hex(random_word()))),
      timeout_(std::chrono::round<std::chrono::milliseconds>(group_options_.timeout)) {
  keep_gpu_from_now_on();
}

WorkPtr ReconfigurableBackend::reconfigure(const c10d::ReconfigureOptions& options) {
  const std::vector<std::string> handles = in_rank_order(options);
  TORCH_CHECK_VALUE(std::ranges::count(handles, handle_) == 1,
                    "reconfigure: the handles must include this rank's, once");
  TORCH_CHECK(used_uuids_.insert(options.uuid).second, "reconfigure: uuid ", options.uuid,
              " was already used");
  is_aborted_ = false;
  exchange_current({});

  GroupOptions next = group_options_;
  next.group_info.rank = index_of(handles, handle_);
  next.group_info.ranks = indices(handles.size());
  next.is_cancelled = [this] { return is_aborted_.load(); };
  next.world_size = next.group_info.size();
  next.timeout = options.timeout.value_or(timeout_);

  // Ranks that were given different members must not meet.
  const std::string prefix =
      cat("reconfigure/", options.uuid, "/", hex(checksum(join(handles, " "))));
  auto backend = c10::make_intrusive<Ours>(c10::make_intrusive<c10d::PrefixStore>(prefix, store_),
                                           std::move(next), vendor_options_);
  backend->setTimeout(timeout_);
  rank_ = backend->getRank();
  size_ = backend->getSize();
  lower_ = Lowering(rank_, size_);
  exchange_current(backend);
  if (is_aborted_) {
    backend->abort();
  }
  return c10::make_intrusive<BatchWork>(std::vector<WorkPtr>());
}

c10::intrusive_ptr<c10d::Backend::Options> ReconfigurableBackend::getBackendOptions() {
  auto options = c10::make_intrusive<BackendOptions>(timeout_);
  options->enable_reconfigure = true;
  return options;
}

void ReconfigurableBackend::setTimeout(std::chrono::milliseconds timeout) {
  timeout_ = timeout;
  if (const auto backend = current_if_any()) {
    backend->setTimeout(timeout);
  }
}

std::uint64_t ReconfigurableBackend::getSequenceNumberForGroup() {
  const auto backend = current_if_any();
  return backend ? backend->getSequenceNumberForGroup() : 0;
}

c10d::ErrorType ReconfigurableBackend::getError() {
  const auto backend = current_if_any();
  return backend ? backend->getError() : c10d::ErrorType::SUCCESS;
}

void ReconfigurableBackend::shutdown() {
  if (const auto backend = current_if_any()) {
    backend->shutdown();
  }
}

void ReconfigurableBackend::abort() {
  is_aborted_ = true;
  std::unique_lock lock(mutex_);
  const auto group = last_group_.lock();
  lock.unlock();
  if (group) {
    python::note_failure_known();
    group->abort(python::exception_remark());
  }
}

c10::intrusive_ptr<Backend> ReconfigurableBackend::current_if_any() {
  const std::scoped_lock lock(mutex_);
  return current_;
}

c10::intrusive_ptr<Backend> ReconfigurableBackend::current() {
  auto backend = current_if_any();
  TORCH_CHECK(backend, "the group has no members until a reconfigure() has succeeded");
  return backend;
}

// Returns the last one, so that it closes outside the lock.
c10::intrusive_ptr<Backend> ReconfigurableBackend::exchange_current(c10::intrusive_ptr<Ours> next) {
  const std::scoped_lock lock(mutex_);
  if (next) {
    last_group_ = next->group().weak_from_this();
  }
  return std::exchange(current_, std::move(next));
}

}  // namespace ucc_safe

#endif
