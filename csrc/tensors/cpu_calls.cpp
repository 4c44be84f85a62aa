#include "tensors/cpu_calls.h"

#include <map>

#include "collectives/guard.h"
#include "tensors/mapped_memory.h"
#include "tensors/nonfinite.h"
#include "tensors/sparse.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

class CpuCollective final : public TensorCall {
 public:
  CpuCollective(TensorOps&& ops, const GroupInfo& group_info, bool checks_finite)
      : TensorCall(std::move(ops)), group_info_(group_info), checks_finite_(checks_finite) {}

 private:
  // Checks before each step, so that no other rank succeeds with the modified values.
  void before_step() override { check_unmodified(); }

  // Inputs are staged only here, after earlier calls have written them.
  Task run(Guard& guard) override {
    if (checks_finite_) {
      co_await refuse_nonfinite(guard, ops(), group_info_);
    } else if (ops().size() > 1) {  // no tensor may be written before all have been compared
      for (const TensorOp& tensor_op : ops()) {
        const Op sizes = sizes_only(tensor_op);
        co_await guard.compare(sizes);
      }
    }
    std::map<const TensorOp*, Staging> snapshots;
    if (ops().size() > 1 && ops_overlap(ops())) {
      for (const TensorOp& tensor_op : ops()) {
        if (tensor_op.signature.kind != CallKind::SparseAllReduce) {
          snapshots.try_emplace(&tensor_op, tensor_op, group_info_.rank, true);
        }
      }
    }
    for (const TensorOp& tensor_op : ops()) {
      if (tensor_op.signature.kind == CallKind::SparseAllReduce) {
        co_await sparse_all_reduce(guard, tensor_op, group_info_.rank, group_info_.size());
        continue;
      }
      snapshots.empty() ? staging_.emplace(tensor_op, group_info_.rank)
                        : staging_.emplace(std::move(snapshots.at(&tensor_op)));
      co_await guard.run(staging_->op());
      staging_->copy_back();
      staging_.reset();
    }
    check_unmodified();
  }

  const GroupInfo& group_info_;
  const bool checks_finite_;
  // Not in the coroutine, which an error unwinds while an RDMA card may still use this memory.
  std::optional<Staging> staging_;
};

class CpuMessage final : public TensorCall {
 public:
  CpuMessage(TensorOps&& message, int tag) : TensorCall(std::move(message)), staging_(ops()[0], 0) {
    envelope = {signature.rank == Signature::kNoRank ? kAnyPeer : ops()[0].root, tag,
                staging_.op().out[0]};
  }

 private:
  const std::byte* payload() override {
    if (is_plain(ops()[0].out.tensors[0])) {  // any other has been copied
      check_unmodified();
    }
    return envelope.data.data();
  }

  void on_received() override {
    if (signature.kind == CallKind::Recv) {
      check_unmodified();
      staging_.copy_back();
    }
  }

  Staging staging_;
};

}  // namespace

TensorCallPtr make_cpu_call(TensorOps&& ops, const Group& group, const Request& request,
                            bool checks_finite) {
  for (TensorOp& tensor_op : ops) {
    tensor_op.shared = group.group_info().size() > 1 ? shared_memory_of(tensor_op) : SharedMemory();
  }
  auto storage_guard = request.async ? std::make_unique<StorageGuard>(ops, &group) : nullptr;
  TensorCallPtr call;
  if (is_message(ops.front().signature.kind)) {
    call = std::make_shared<CpuMessage>(std::move(ops), request.tag);
  } else {
    call = std::make_shared<CpuCollective>(std::move(ops), group.group_info(), checks_finite);
  }
  call->set_storage_guard(std::move(storage_guard));
  return call;
}

}  // namespace ucc_safe
