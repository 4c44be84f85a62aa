// The differences between torch 2.11 and 2.16 that the C++ code must know.
#pragma once

#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/version.h>

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "tensors/result_future.h"

#define UCC_SAFE_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace ucc_safe {

// Whether torch attaches its Flight Recorder to every backend.
inline constexpr bool kTorchRecordsOurCalls = UCC_SAFE_TORCH_AT_LEAST(2, 15);

// torchfrtrace refuses a call of a backend that it does not know.
inline constexpr bool kTraceAnalyzerKnowsGloo = UCC_SAFE_TORCH_AT_LEAST(2, 13);

// The shorter name starts in 2.13.
using PremulSupplement = c10d::NCCLPreMulSumSupplement;

inline bool all_threads_are_profiled() {
#if UCC_SAFE_TORCH_AT_LEAST(2, 14)
  return torch::profiler::impl::ProfilerStateBase::getGlobal() != nullptr;
#else
  return torch::profiler::impl::ProfilerStateBase::get(true) != nullptr;
#endif
}

struct BackendOptions : c10d::Backend::Options {
  explicit BackendOptions(std::chrono::milliseconds timeout) : Options("ucc_safe", timeout) {}
#if UCC_SAFE_TORCH_AT_LEAST(2, 14)
  c10::intrusive_ptr<Options> clone() const override {
    return c10::make_intrusive<BackendOptions>(*this);
  }
#endif
};

// How torch's Flight Recorder learns that a call has finished.
class WorkBase : public c10d::Work {
 public:
  using Work::Work;

#if UCC_SAFE_TORCH_AT_LEAST(2, 16)
  bool hasFutureResult() const override {
    expect_recorder();
    return true;
  }
#elif UCC_SAFE_TORCH_AT_LEAST(2, 15)
  std::uint64_t getCompletionKey() const override {
    expect_recorder();
    return completion_key;
  }

  static inline std::atomic<std::uint64_t> completion_keys{0};
  const std::uint64_t completion_key = ++completion_keys;
#endif

  // After either of those, the recorder calls isCompleted() or getFutureResult() once. That call
  // must not count as the program waiting for the Work.
  void expect_recorder() const { recorder_asks_next_ = true; }
  bool is_asked_by_recorder() { return recorder_asks_next_ && recorder_asks_next_.exchange(false); }

 private:
  mutable std::atomic<bool> recorder_asks_next_{false};
};

// torch 2.15, and only that version, learns of finished calls through hooks on the backend.
class BackendBase : public c10d::Backend {
 public:
  using Backend::Backend;

#if UCC_SAFE_TORCH_AT_LEAST(2, 15) && !UCC_SAFE_TORCH_AT_LEAST(2, 16)
  bool supportsCompletionHooks() const override { return true; }
  void registerCompletionHook(std::int64_t id, c10d::CompletionHook hook) override {
    const std::scoped_lock lock(completion_hooks_->mutex);
    completion_hooks_->by_id[id] = std::move(hook);
  }
  void unregisterCompletionHook(std::int64_t id) override {
    const std::scoped_lock lock(completion_hooks_->mutex);
    completion_hooks_->by_id.erase(id);
  }

 protected:
  void report_completion_of(c10d::Work& work) {
    auto& ours = dynamic_cast<WorkBase&>(work);
    ours.expect_recorder();
    const FuturePtr result = ours.getFutureResult();
    result->addCallback(
        [hooks = completion_hooks_, key = ours.completion_key](c10::ivalue::Future& future) {
          const std::scoped_lock lock(hooks->mutex);
          for (const auto& [id, hook] : hooks->by_id) {
            if (result_in(future) == c10d::WorkResult::SUCCESS) {
              hook({key, std::nullopt});
            }
          }
        });
  }

 private:
  struct CompletionHooks {
    std::mutex mutex;
    std::map<std::int64_t, c10d::CompletionHook> by_id;
  };
  const std::shared_ptr<CompletionHooks> completion_hooks_ = std::make_shared<CompletionHooks>();
#else

 protected:
  static void report_completion_of(c10d::Work& /*work*/) {}
#endif
};

}  // namespace ucc_safe
