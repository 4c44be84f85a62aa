// The Work of a batch of calls.
#pragma once

#include "tensors/compat.h"

namespace ucc_safe {

// Covers the calls between startCoalescing() and endCoalescing(). Thread-safe.
class BatchWork final : public WorkBase {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  explicit BatchWork(std::vector<WorkPtr> works)
      : WorkBase(-1, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override { return std::ranges::all_of(works_, &Work::isCompleted); }
  bool isSuccess() const override { return std::ranges::all_of(works_, &Work::isSuccess); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { std::ranges::for_each(works_, &Work::synchronize); }
  void blockCurrentStream() override { std::ranges::for_each(works_, &Work::blockCurrentStream); }
  void abort() override { std::ranges::for_each(works_, &Work::abort); }
  FuturePtr getFuture() override;
  FuturePtr getFutureResult() override;
  std::uint64_t getSequencenumber() const override {
    return works_.empty() ? 0 : works_.back()->getSequencenumber();
  }

 private:
  const std::vector<WorkPtr> works_;
};

}  // namespace ucc_safe
