#include "tensors/profiler.h"

#include <c10/util/ThreadLocalDebugInfo.h>

#include "tensors/compat.h"

namespace ucc_safe {
namespace {

using c10::ThreadLocalDebugInfo;
using torch::profiler::impl::ProfilerStateBase;

// torch has no public way to ask whether a given profile is still recording.
struct Recording : ProfilerStateBase {
  static bool has_stopped(const ProfilerStateBase& profile) {
    return profile.*(&Recording::handle_) == 0;
  }
};

}  // namespace

bool is_profiled() {
  const auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  return callbacks && callbacks->callbacks_.size() > 1;
}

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

Tensors profiled_inputs(const TensorOps& ops) {
  Tensors inputs;
  for (const TensorOp& tensor_op : ops) {
    const TensorArgs& args = tensor_op.in.tensors.empty() ? tensor_op.out : tensor_op.in;
    inputs.insert(inputs.end(), args.tensors.begin(), args.tensors.end());
  }
  return inputs;
}

ProfiledLaunch::ProfiledLaunch(const TensorOps& ops) {
  if (is_profiled() && record_.emplace(at::RecordScope::USER_SCOPE).isActive()) {
    const Tensors tensors = profiled_inputs(ops);
    const std::vector<c10::IValue> inputs(tensors.begin(), tensors.end());
    record_->before(label_of(ops.front().signature).title,
                    c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }
}

std::function<void()> guard_profiler_end(std::function<void()> end) {
  if (!end) {
    return nullptr;
  }
  if (all_threads_are_profiled()) {
    end();  // a global profile cannot be kept alive
    return nullptr;
  }
  const auto* profile = dynamic_cast<const ProfilerStateBase*>(
      ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
  return [end = std::move(end), profile, owner = ThreadLocalDebugInfo::current()]() mutable {
    if (profile == nullptr || !Recording::has_stopped(*profile)) {
      end();
      return;
    }
    // Destroying the event also ends it, which is harmless while the thread has no profile.
    auto info = ThreadLocalDebugInfo::current();
    ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
    end = nullptr;
    ThreadLocalDebugInfo::_forceCurrentDebugInfo(std::move(info));
  };
}

}  // namespace ucc_safe
