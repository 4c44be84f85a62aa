#include "tensors/cpu_calls.h"

#include <map>

#include "collectives/guard.h"
#include "tensors/sparse.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

class CpuCollective final : public TensorCall {
 public:
  CpuCollective(Steps steps, int rank, int size)
      : TensorCall(std::move(steps)), rank_(rank), size_(size) {}

 private:
  // Inputs are read only now, when earlier calls have written them.
  Task run(Collectives& collectives) override {
    std::map<const Step*, Staging> early;
    if (steps().size() > 1 && are_entangled(steps())) {
      for (const Step& step : steps()) {
        if (step.signature.kind != CallKind::SparseAllReduce) {
          early.try_emplace(&step, step, rank_, true);
        }
      }
    }
    for (const Step& step : steps()) {
      if (step.signature.kind == CallKind::SparseAllReduce) {
        co_await sparse_all_reduce(collectives, step, rank_, size_);
        continue;
      }
      const Staging staging = early.empty() ? Staging(step, rank_) : std::move(early.at(&step));
      co_await collectives.run(staging.op());
      staging.copy_back();
    }
  }

  int rank_;
  int size_;
};

class CpuMessage final : public TensorCall {
 public:
  CpuMessage(Step step, int tag) : TensorCall({std::move(step)}), staging_(steps()[0], 0) {
    envelope = {signature.rank == Signature::kNoRank ? kAnyPeer : steps()[0].root, tag,
                staging_.op().out[0]};
  }

 private:
  void on_received() override { staging_.copy_back(); }

  Staging staging_;
};

}  // namespace

TensorCallPtr make_cpu_collective(Steps steps, int rank, int size) {
  return std::make_shared<CpuCollective>(std::move(steps), rank, size);
}

TensorCallPtr make_cpu_message(Step step, int tag) {
  return std::make_shared<CpuMessage>(std::move(step), tag);
}

}  // namespace ucc_safe
