#include "tensors/work.h"

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tensors/interpreter.h"
#include "tensors/profiler.h"

namespace ucc_safe {
namespace {

// A call of this size takes less time than waking a thread does.
constexpr std::uint64_t kMostElementsOfSmallCall = 4096;
constexpr Seconds kSpinForFuture = 30us;

bool is_small_collective(const Call& call) {
  const Signature& signature = call.signature;
  // The count of a sparse or pairwise call says nothing about what other ranks send.
  return !call.is_message() && signature.parts == 1 &&
         signature.count <= kMostElementsOfSmallCall &&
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

}  // namespace

Work::Work(std::shared_ptr<Group> group, TensorCallPtr call)
    : WorkBase(group->group_info().rank, label_of(call->signature).type,
               is_profiled() ? label_of(call->signature).title : nullptr,
               is_profiled() ? std::optional(profiled_inputs(call->ops())) : std::nullopt),
      group_(std::move(group)),
      call_(std::move(call)) {
  call_->set_profiler_end(
      outliving_its_profile(std::exchange(recordFunctionEndCallback_, nullptr)));
}

bool Work::isCompleted() {
  if (is_asked_by_recorder()) {
    return call_->done() && !call_->failure();
  }
  return is_done() && (call_->failure() || call_->has_finished_on_device());
}

bool Work::is_done() {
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

std::exception_ptr Work::exception() const { return call_->done() ? call_->error() : nullptr; }

int Work::sourceRank() const {
  TORCH_CHECK(call_->signature.kind == CallKind::Recv && call_->done(),
              "only a recv that has finished has a source");
  return call_->envelope.peer;
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(is_done(), "the call has not finished; wait() for it first");
  wait(kNoTimeout);
  return call_->results();
}

bool Work::wait(std::chrono::milliseconds timeout) {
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

void Work::synchronize() {
  if (!call_->devices().empty()) {
    wait(kNoTimeout);
  }
  c10d::Work::synchronize();
}

void Work::blockCurrentStream() {
  call_->devices().empty() ? c10d::Work::blockCurrentStream() : synchronize();
}

void Work::abort() {
  if (!isCompleted()) {
    python::note_failure_known();
    group_->abort(python::exception_remark());
  }
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  if (is_small_collective(*call_)) {
    group_->hurry(*call_, kSpinForFuture);
  }
  return call_->future(call_);
}

FuturePtr Work::getFutureResult() { return call_->result.get(!is_asked_by_recorder()); }

bool needs_work(bool async) {
  return async || kTorchRecordsOurCalls || c10d::allow_inflight_collective_as_graph_input();
}

WorkPtr start_call(const std::shared_ptr<Group>& group, const TensorCallPtr& call,
                   const Request& request) {
  call->timeout = request.timeout;
  auto work = c10::make_intrusive<Work>(group, call);
  if (request.async) {
    group->submit(call, is_small_collective(*call));
    return work;
  }
  group->run(call, python::check_signals);
  work->wait(kNoTimeout);
  return needs_work(false) ? work : nullptr;
}

}  // namespace ucc_safe
