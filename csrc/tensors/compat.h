// The differences between torch 2.11 and 2.14 that the C++ code must know.
#pragma once

#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#define UCC_SAFE_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace ucc_safe {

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

// 2.14 renames several virtuals and forwards between the names, so we override the old ones. This
// base adds the one that is new.
class BackendBase : public c10d::Backend {
 public:
  using Backend::Backend;

#if UCC_SAFE_TORCH_AT_LEAST(2, 14)
  c10::intrusive_ptr<c10d::Work> gather_single(at::Tensor& output, at::Tensor& input,
                                               const c10d::GatherOptions& options) override {
    return gather_flat(output, input, options);
  }
#endif

 protected:
  virtual c10::intrusive_ptr<c10d::Work> gather_flat(at::Tensor& output, at::Tensor& input,
                                                     const c10d::GatherOptions& options) = 0;
};

}  // namespace ucc_safe
