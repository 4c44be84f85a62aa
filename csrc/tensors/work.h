// The handle of a call that is over when its group has finished it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime/group.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// How the caller wants a call made.
struct Request {
  Seconds timeout{};
  bool async = true;
  int tag = 0;
};

// The call goes on whether or not it is kept. Any thread may call.
class Work final : public c10d::Work {
 public:
  // For a call that is about to be submitted. It starts the profiler's event.
  Work(std::shared_ptr<Group> group, TensorCallPtr call);

  bool isCompleted() override;
  bool isSuccess() const override { return !call_->done() || !call_->failure(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override;
  void abort() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return call_->number(); }

 private:
  bool is_done();  // on the host; a device may still be at work

  const std::shared_ptr<Group> group_;
  const TensorCallPtr call_;
};

// A call that is not async returns null, as on NCCL, which saves a microsecond in Python. In one
// mode torch would wait on that.
bool needs_work(bool async);

// Submits the call, and waits for it unless it is async. Throws Error or Interrupted.
WorkPtr start_call(const std::shared_ptr<Group>& group, const TensorCallPtr& call,
                   const Request& request);

}  // namespace ucc_safe
