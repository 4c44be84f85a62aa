// The c10d::Backend.
#pragma once

#include "c10d/failure_hooks.h"
#include "device/dispatch.h"
#include "runtime/group_builder.h"
#include "tensors/compat.h"
#include "tensors/lowering.h"
#include "tensors/work.h"

namespace ucc_safe {

// Every call is lowered to TensorOps and goes through post(). Thread-safe; call without the GIL.
class Backend final : public BackendBase {
 public:
  using TensorLists = std::vector<Tensors>;

  // Collective over the group's ranks. `store` replaces `group_options.store`.
  Backend(StorePtr store, GroupOptions group_options, VendorOptions vendor_options);
  ~Backend() override;

  Group& group() const { return *group_; }
  DeviceDispatch& device() { return device_; }
  // The underlying NCCL or XCCL backend. Connects it first.
  c10::intrusive_ptr<c10d::Backend> vendor_backend();

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  bool supportsCoalescing() const override { return device_.is_capturing(); }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // NOLINTNEXTLINE(readability-const-return-type): c10d declares it so
  const std::string getBackendName() const override { return "ucc_safe"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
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

 private:
  // A timeout of zero or less means the group's timeout.
  struct Timing {
    std::chrono::milliseconds timeout{};
    bool async = true;
  };

  static Timing timing(const auto& options) { return {options.timeout, options.asyncOp}; }

  WorkPtr gather_flat(at::Tensor& output, at::Tensor& input,
                      const c10d::GatherOptions& options) override;

  void set_abort_hook(std::int64_t id, std::function<void()> hook) override {
    failure_hooks_->set(id, std::move(hook));
  }

  Lowering lower() const { return Lowering(group_->group_info()); }
  Request request_for(Timing timing, int tag);
  void await_turn(Seconds timeout);
  WorkPtr post_on_device(TensorOps ops, const Request& request);
  WorkPtr post_on_cpu(TensorOps ops, const Request& request);
  WorkPtr post(TensorOp tensor_op, Timing timing, int tag = 0);
  WorkPtr post(TensorOps ops, Timing timing, int tag = 0);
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
  bool carries_cpu_tensors_ = true;
  DeviceDispatch device_;
  std::once_flag named_;
  std::atomic<bool> coalescing_{false};
  std::optional<c10::Device> eager_device_;  // set before another thread has the backend

  std::mutex mutex_;
  StorePtr store_;
  std::vector<WorkPtr> batch_;
  // Up to 2.13, torch asks for the same split once for each device type.
  c10::weak_intrusive_ptr<c10d::Store> last_split_store_{StorePtr()};
  c10::weak_intrusive_ptr<c10d::Backend> last_split_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace ucc_safe
