// The backend of init_process_group(enable_reconfigure=True), which torch has from 2.14.
#pragma once

#include <set>

#include "c10d/backend.h"

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace ucc_safe {

// Forwards each call to the Backend of the last reconfigure(), which is a job of its own. No other
// method may run during reconfigure(), except abort(). Call without the GIL.
class ReconfigurableBackend final : public c10d::Backend {
 public:
  using Ours = ucc_safe::Backend;
  using TensorLists = Ours::TensorLists;
  using Splits = std::vector<std::int64_t>;

  // All that will ever be members must share `store`.
  ReconfigurableBackend(StorePtr store, GroupOptions group_options, VendorOptions vendor_options);

  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;

  // NOLINTNEXTLINE(readability-const-return-type): c10d declares it so
  const std::string getBackendName() const override { return "ucc_safe"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override;
  c10d::ErrorType getError() override;
  void shutdown() override;
  void abort() override;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return current()->allreduce(tensors, options);
  }
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return current()->allreduce_sparse(tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return current()->allreduce_coalesced(tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return current()->reduce(tensors, options);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return current()->broadcast(tensors, options);
  }
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return current()->allgather(outputs, inputs, options);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return current()->_allgather_base(output, input, options);
  }
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return current()->allgather_coalesced(outputs, inputs, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return current()->allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return current()->gather(outputs, inputs, options);
  }
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return current()->gather_single(output, input, options);
  }
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    return current()->scatter(outputs, inputs, options);
  }
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return current()->reduce_scatter(outputs, inputs, options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return current()->_reduce_scatter_base(output, input, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return current()->reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return current()->alltoall(outputs, inputs, options);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                        Splits& input_splits, const c10d::AllToAllOptions& options) override {
    return current()->alltoall_base(output, input, output_splits, input_splits, options);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return current()->barrier(options);
  }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    current()->monitoredBarrier(options, wait_all_ranks);
  }
  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return current()->send(tensors, peer, tag);
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return current()->recv(tensors, peer, tag);
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return current()->recvAnysource(tensors, tag);
  }
  void startCoalescing() override { current()->startCoalescing(); }
  WorkPtr endCoalescing() override { return current()->endCoalescing(); }

 private:
  c10::intrusive_ptr<Ours> current_if_any();
  c10::intrusive_ptr<Ours> current();
  c10::intrusive_ptr<Ours> exchange_current(c10::intrusive_ptr<Ours> next);

  const StorePtr store_;
  const GroupOptions group_options_;
  const VendorOptions vendor_options_;
  const std::string handle_;
  std::chrono::milliseconds timeout_;
  std::set<std::int64_t> used_uuids_;

  std::mutex mutex_;
  c10::intrusive_ptr<Ours> current_;
};

}  // namespace ucc_safe

#endif
