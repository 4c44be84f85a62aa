// The handle of one call, or of a batch.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend/tensor_call.h"
#include "core/group.h"

namespace ucc_safe {

// The calls go on whether or not it is kept. Any thread may call.
class Work final : public c10d::Work {
 public:
  using Calls = c10::SmallVector<TensorCallPtr, 1>;

  // For a call that is about to be submitted. It starts the profiler's event.
  Work(std::shared_ptr<Group> group, const TensorCallPtr& call);
  // For calls that are under way.
  Work(std::shared_ptr<Group> group, Calls calls);

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override;

 private:
  bool is_done();  // on the host; a device may still be at work

  const std::shared_ptr<Group> group_;
  const Calls calls_;
};

}  // namespace ucc_safe
