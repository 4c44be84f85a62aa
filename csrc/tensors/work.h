// The Work of a call that completes when its group finishes it.
#pragma once

#include "runtime/group.h"
#include "tensors/compat.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The caller's options for one call.
struct Request {
  Seconds timeout{};
  bool async = true;
  int tag = 0;
};

// Dropping a Work does not cancel its call. Thread-safe.
class Work final : public WorkBase {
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
  FuturePtr getFutureResult() override;
  std::uint64_t getSequencenumber() const override { return call_->number(); }

 private:
  bool is_done();  // on the host; the device may still be running it

  const std::shared_ptr<Group> group_;
  const TensorCallPtr call_;
};

// A blocking call returns no Work, as on NCCL, which saves a microsecond in Python. But torch waits
// on one under allow_inflight_collective_as_graph_input(), and its recorder learns from one.
bool needs_work(bool async);

// Submits the call, and waits for it unless it is async. Throws Error or Interrupted.
WorkPtr start_call(const std::shared_ptr<Group>& group, const TensorCallPtr& call,
                   const Request& request);

}  // namespace ucc_safe
