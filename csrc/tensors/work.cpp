#include "tensors/work.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tensors/interpreter.h"
#include "tensors/profiler.h"

namespace ucc_safe {
namespace {

// A call of this size takes less time than waking a thread does.
constexpr std::uint64_t kSmallCallElements = 4096;
constexpr Seconds kSpinForFuture = 30us;

bool is_small_collective(const Call& call) {
  const Signature& signature = call.signature;
  // The count of a sparse or pairwise call says nothing about what other ranks send.
  return !call.is_message() && signature.parts == 1 && signature.count <= kSmallCallElements &&
         signature.kind != CallKind::SparseAllReduce && !is_pairwise(signature.kind);
}

Failure expired(const Call& call, const GroupInfo& group_info, Seconds timeout) {
  std::vector<int> awaited;
  if (call.is_message() && call.signature.rank != Signature::kNoRank) {
    awaited.push_back(call.signature.rank);
  }
  return {
      Failure::Kind::Timeout, awaited,
      cat(name_call(call, group_info),
          " had not finished when the timeout of this wait expired after ", timeout.count(), " s",
          awaited.empty() ? "" : ", waiting for " + name_ranks(awaited), "; the call goes on")};
}

// Dropping a Work does not cancel its call. Thread-safe.
class CallWork final : public WorkBase {
 public:
  // For a call that is about to be submitted. If `profiled`, it starts the profiler's event.
  CallWork(std::shared_ptr<Group> group, TensorCallPtr call, bool profiled)
      : WorkBase(group->group_info().rank, label_of(call->signature).type,
                 profiled ? label_of(call->signature).title : nullptr,
                 profiled ? std::optional(profiled_inputs(call->ops())) : std::nullopt),
        group_(std::move(group)),
        call_(std::move(call)) {
    call_->set_profiler_end(guard_profiler_end(std::exchange(recordFunctionEndCallback_, nullptr)));
  }

  bool isSuccess() const override { return !call_->done() || !call_->failure(); }
  std::exception_ptr exception() const override { return call_->done() ? call_->error() : nullptr; }

  std::uint64_t getSequencenumber() const override { return call_->number(); }

  bool isCompleted() override {
    if (is_asked_by_recorder()) {
      return call_->done() && !call_->failure();
    }
    return is_done() && (call_->failure() || call_->has_finished_on_device());
  }

  int sourceRank() const override {
    TORCH_CHECK(call_->signature.kind == CallKind::Recv && call_->done(),
                "only a recv that has finished has a source");
    return call_->envelope.peer;
  }

  std::vector<at::Tensor> result() override {
    TORCH_CHECK(is_done(), "the call has not finished; wait() for it first");
    wait(kNoTimeout);
    return call_->results();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const Seconds limit = timeout == kNoTimeout ? kForever : std::max<Seconds>(timeout, 0s);
    python::translate_errors([&] {
      if (!group_->wait(*call_, limit, python::check_signals)) {
        throw Error(expired(*call_, group_->group_info(), limit));
      }
    });
    call_->restore_shapes();
    call_->publish();
    if (call_->failure()) {
      std::rethrow_exception(call_->error());
    }
    call_->order_stream();
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::Work::synchronize();  // takes it off torch's list of unwaited calls
    }
    return true;
  }

  void synchronize() override {
    if (!call_->devices().empty()) {
      wait(kNoTimeout);
    }
    c10d::Work::synchronize();
  }

  void blockCurrentStream() override {
    call_->devices().empty() ? c10d::Work::blockCurrentStream() : synchronize();
  }

  void abort() override {
    if (!isCompleted()) {
      python::note_failure_known();
      group_->abort(python::exception_remark());
    }
  }

  FuturePtr getFutureResult() override {
    refuse_if_forked();
    return call_->result.get(!is_asked_by_recorder());
  }

  FuturePtr getFuture() override {
    refuse_if_forked();
    if (is_small_collective(*call_)) {
      group_->hurry(*call_, kSpinForFuture);
    }
    return call_->future(call_);
  }

 private:
  // No thread of a forked child would finish the call.
  void refuse_if_forked() const {
    if (!call_->done()) {
      python::translate_errors([&] { group_->refuse_if_forked(); });
    }
  }

  // On the host; the device may still be running it.
  bool is_done() {
    refuse_if_forked();
    call_->note_polled();
    if (is_small_collective(*call_)) {
      group_->hurry(*call_);
    }
    if (!call_->done()) {
      return false;
    }
    call_->publish();
    return true;
  }

  const std::shared_ptr<Group> group_;
  const TensorCallPtr call_;
};

}  // namespace

bool needs_work(bool async) {
  return async || kTorchRecordsOurCalls || c10d::allow_inflight_collective_as_graph_input();
}

WorkPtr start_call(const std::shared_ptr<Group>& group, const TensorCallPtr& call,
                   const Request& request) {
  call->timeout = request.timeout;
  auto work = c10::make_intrusive<CallWork>(group, call, is_profiled());
  if (request.async) {
    group->submit(call, is_small_collective(*call));
    return work;
  }
  group->run(call, python::check_signals);
  work->wait(kNoTimeout);
  return needs_work(false) ? work : nullptr;
}

}  // namespace ucc_safe
