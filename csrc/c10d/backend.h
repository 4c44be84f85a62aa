// The c10d::Backend.
#pragma once

#include "c10d/collectives.h"
#include "c10d/failure_hooks.h"
#include "device/dispatch.h"
#include "runtime/group_builder.h"
#include "tensors/cpu_engines.h"

namespace ucc_safe {

// Thread-safe; call without the GIL.
class Backend final : public Collectives {
 public:
  // Collective over the group's ranks. `store` replaces `group_options.store`.
  Backend(StorePtr store, GroupOptions group_options, VendorOptions vendor_options);
  ~Backend() override;

  Group& group() const { return *group_; }
  DeviceDispatch& device() { return device_; }
  // The underlying NCCL or XCCL backend. Connects it first.
  c10::intrusive_ptr<c10d::Backend> vendor_backend();

  WorkPtr submit(TensorOps&& ops, Request request) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

  bool supportsCoalescing() const override { return device_.is_capturing(); }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  std::uint64_t getSequenceNumberForGroup() override { return group_->calls_made(); }
  c10d::ErrorType getError() override;
  void shutdown() override;
  void abort() override;

  void eagerConnectSingleDevice(at::Device device) override;
  std::shared_ptr<c10::Allocator> getMemAllocator() override;
  bool supportsTensorAlloc(c10::DeviceIndex index) override;
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const StorePtr& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;

#if UCC_SAFE_TORCH_AT_LEAST(2, 14)
  void registerAbortHook(std::int64_t id, c10d::AbortHook hook) override {
    failure_hooks_->set(id, std::move(hook));
  }
  void unregisterAbortHook(std::int64_t id) override { failure_hooks_->set(id, nullptr); }
#endif
#if UCC_SAFE_TORCH_AT_LEAST(2, 15)
  bool supportsAbortHooks() const override { return offers_abort_hooks; }
#endif
  bool offers_abort_hooks = true;  // cleared only while torch sets the group up; see _compat.py

 private:
  void release_store();
  std::vector<WorkPtr>* own_batch();  // null unless this thread is coalescing
  Seconds begin_call(Seconds timeout = 0s);
  void await_turn(Seconds timeout);
  WorkPtr dispatch(TensorOps&& ops, const Request& request);
  GroupOptions options_for(const std::vector<int>& ranks, const Options* options) const;
  c10::intrusive_ptr<Backend> make_child(const StorePtr& store, GroupOptions group_options,
                                         const c10::intrusive_ptr<Options>& options);

  const Settings settings_;
  const bool is_world_;
  const bool is_side_;
  const int world_size_;
  std::atomic<std::chrono::milliseconds> timeout_;
  const std::shared_ptr<Group> group_;
  const std::shared_ptr<FailureHooks> failure_hooks_ = FailureHooks::watch(group_);
  const bool carries_cpu_tensors_ = size_ == 1 || names_cpu_engine(settings_);
  DeviceDispatch device_;
  std::once_flag named_;
  std::atomic<bool> has_batches_{false};
  std::optional<c10::Device> eager_device_;  // set before another thread has the backend

  std::mutex mutex_;
  StorePtr store_;
  std::map<std::thread::id, std::vector<WorkPtr>> batches_;  // each is used only by its thread
  // Up to 2.13, torch asks for the same split once for each device type.
  c10::weak_intrusive_ptr<c10d::Store> last_split_store_{StorePtr()};
  c10::weak_intrusive_ptr<c10d::Backend> last_split_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace ucc_safe
