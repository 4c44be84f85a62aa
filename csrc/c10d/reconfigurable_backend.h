// The backend of init_process_group(enable_reconfigure=True), which torch has from 2.14.
#pragma once

#include <set>

#include "c10d/backend.h"

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace ucc_safe {

// Forwards each call to the Backend of the last reconfigure(), which is a job of its own. No other
// method may run during reconfigure(), except abort(). Call without the GIL.
class ReconfigurableBackend final : public Collectives {
 public:
  using Ours = ucc_safe::Backend;

  // All that will ever be members must share `store`.
  ReconfigurableBackend(StorePtr store, GroupOptions group_options, VendorOptions vendor_options);

  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;

  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  std::uint64_t getSequenceNumberForGroup() override;
  c10d::ErrorType getError() override;
  void shutdown() override;
  void abort() override;

  WorkPtr submit(TensorOps&& ops, Request request) override {
    return current()->submit(std::move(ops), request);
  }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    current()->monitoredBarrier(options, wait_all_ranks);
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
  std::atomic<bool> is_aborted_{false};  // since the last reconfigure() began

  std::mutex mutex_;
  c10::intrusive_ptr<Ours> current_;
  std::weak_ptr<Group> last_group_;  // also while reconfigure() waits for it to close
};

}  // namespace ucc_safe

#endif
