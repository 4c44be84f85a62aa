#include "backend/work.h"

#include <ATen/record_function.h>

#include "backend/profiler.h"
#include "backend/python.h"

namespace ucc_safe {
namespace {

struct Label {
  c10d::OpType type;
  const char* title;  // as the profiler shows it
};

Label label_of(const Signature& signature) {
  using c10d::OpType;
  switch (signature.kind) {
    case CallKind::AllReduce: return {OpType::ALLREDUCE, "ucc_safe:all_reduce"};
    case CallKind::SparseAllReduce: return {OpType::ALLREDUCE, "ucc_safe:sparse_all_reduce"};
    case CallKind::Reduce: return {OpType::REDUCE, "ucc_safe:reduce"};
    case CallKind::ReduceScatter: return {OpType::REDUCE_SCATTER, "ucc_safe:reduce_scatter"};
    case CallKind::Broadcast: return {OpType::BROADCAST, "ucc_safe:broadcast"};
    case CallKind::AllGather: return {OpType::ALLGATHER, "ucc_safe:all_gather"};
    case CallKind::Gather: return {OpType::GATHER, "ucc_safe:gather"};
    case CallKind::Scatter: return {OpType::SCATTER, "ucc_safe:scatter"};
    case CallKind::AllToAll: return {OpType::ALLTOALL, "ucc_safe:all_to_all"};
    case CallKind::Send: return {OpType::SEND, "ucc_safe:send"};
    case CallKind::Recv:
      return signature.rank == Signature::kNoRank
                 ? Label{OpType::RECVANYSOURCE, "ucc_safe:recvAnySource"}
                 : Label{OpType::RECV, "ucc_safe:recv"};
    case CallKind::Barrier: break;
  }
  return {OpType::BARRIER, "ucc_safe:barrier"};
}

std::optional<Tensors> profiled_inputs(const TensorCall& call) {
  if (!at::hasCallbacks()) {
    return std::nullopt;
  }
  Tensors inputs;
  for (const Step& step : call.steps()) {
    const Side& side = step.in.tensors.empty() ? step.out : step.in;
    inputs.insert(inputs.end(), side.tensors.begin(), side.tensors.end());
  }
  return inputs;
}

Failure expired(const Call& call, const Party& party, Seconds timeout) {
  std::vector<int> awaited;
  if (call.is_message() && call.signature.rank != Signature::kNoRank) {
    awaited.push_back(call.signature.rank);
  }
  return {
      Failure::Kind::Timeout, awaited,
      cat(name_call(call, party), " had not finished when the timeout of this wait expired after ",
          timeout.count(), " s", awaited.empty() ? "" : ", waiting for " + name_ranks(awaited),
          "; the call goes on")};
}

}  // namespace

Work::Work(std::shared_ptr<Group> group, const TensorCallPtr& call)
    : c10d::Work(group->party().rank, label_of(call->signature).type,
                 at::hasCallbacks() ? label_of(call->signature).title : nullptr,
                 profiled_inputs(*call)),
      group_(std::move(group)),
      calls_{call} {
  call->set_profiler_end(outliving_its_profile(std::exchange(recordFunctionEndCallback_, nullptr)));
}

Work::Work(std::shared_ptr<Group> group, Calls calls)
    : c10d::Work(group->party().rank, c10d::OpType::COALESCED),
      group_(std::move(group)),
      calls_(std::move(calls)) {}

bool Work::isCompleted() {
  return is_done() && std::ranges::all_of(calls_, [](const TensorCallPtr& call) {
           return call->failure() || call->has_landed();
         });
}

bool Work::is_done() {
  return std::ranges::all_of(calls_, [](const TensorCallPtr& call) {
    call->demand();
    if (!call->done()) {
      return false;
    }
    call->publish();
    return true;
  });
}

bool Work::isSuccess() const {
  return std::ranges::none_of(calls_,
                              [](const auto& call) { return call->done() && call->failure(); });
}

std::exception_ptr Work::exception() const {
  const auto* failed = std::ranges::find_if(
      calls_, [](const auto& call) { return call->done() && call->failure(); });
  return failed == calls_.end() ? nullptr : (*failed)->error();
}

int Work::sourceRank() const {
  TORCH_CHECK(
      calls_.size() == 1 && calls_[0]->signature.kind == CallKind::Recv && calls_[0]->done(),
      "only a recv that has finished has a source");
  return calls_[0]->envelope.peer;
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(is_done(), "the call has not finished; wait() for it first");
  Tensors all;
  for (const TensorCallPtr& call : calls_) {
    if (!call->failure()) {
      call->order_stream();
    }
    std::ranges::move(call->results(), std::back_inserter(all));
  }
  return all;
}

bool Work::wait(std::chrono::milliseconds timeout) {
  const Seconds limit = timeout == kNoTimeout ? kForever : std::max<Seconds>(timeout, 0s);
  const auto start = limit == kForever ? Clock::time_point() : Clock::now();
  for (const TensorCallPtr& call : calls_) {
    python::translate_errors([&] {
      const Seconds left = limit == kForever ? limit : limit - Seconds(Clock::now() - start);
      if (!group_->wait(*call, left, python::check_signals)) {
        throw Error(expired(*call, group_->party(), limit));
      }
    });
    call->publish();
    if (call->failure()) {
      std::rethrow_exception(call->error());
    }
    call->order_stream();
  }
  return true;
}

void Work::abort() {
  if (!isCompleted()) {
    group_->abort();
  }
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  using Future = c10::ivalue::Future;
  if (calls_.size() == 1) {
    return calls_[0]->future();
  }
  c10::List<c10::intrusive_ptr<Future>> futures(
      c10::FutureType::create(c10::ListType::ofTensors()));
  std::vector<c10::Device> devices;
  for (const TensorCallPtr& call : calls_) {
    futures.push_back(call->future());
    std::ranges::copy(call->devices(), std::back_inserter(devices));
  }
  auto whole = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
  c10::collectAll(futures)->addCallback([futures, whole](Future& all) {
    if (all.hasError()) {
      whole->setError(all.exception_ptr());
      return;
    }
    Tensors results;
    for (const c10::intrusive_ptr<Future>& future : futures.vec()) {
      future->wait();  // orders the current stream, on which `whole` records its event
      std::ranges::move(future->value().toTensorVector(), std::back_inserter(results));
    }
    whole->markCompleted(results);
  });
  return whole;
}

std::uint64_t Work::getSequencenumber() const {
  return calls_.empty() ? 0 : calls_.back()->number();
}

}  // namespace ucc_safe
