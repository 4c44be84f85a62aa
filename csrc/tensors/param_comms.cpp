#include "tensors/param_comms.h"

#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "tensors/profiler.h"

namespace ucc_safe {
namespace {

// As NCCL's backend spells them.
std::string collective_name(CallKind kind) {
  const bool is_allreduce = kind == CallKind::AllReduce || kind == CallKind::SparseAllReduce;
  return std::string(is_allreduce ? "allreduce" : call_name(kind));
}

std::int64_t count_elements(const Tensors& tensors) {
  std::int64_t count = 0;
  for (const at::Tensor& tensor : tensors) {
    count += tensor.numel();
  }
  return count;
}

// The step between the members' global ranks, or -1 if it varies.
int stride_of(const std::vector<int>& ranks) {
  const int stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
  const auto differs = [&](int rank, int next) { return next - rank != stride; };
  return std::ranges::adjacent_find(ranks, differs) == ranks.end() ? stride : -1;
}

}  // namespace

void record_param_comms(const TensorOps& ops, const GroupInfo& group_info, const std::string& uid,
                        const std::string& description, std::uint64_t number) {
  const TensorOp& first = ops.front();
  const CallKind kind = first.signature.kind;
  const Tensors inputs = profiled_inputs(ops);
  const Tensors outputs = outputs_of(ops);
  const std::vector<std::int64_t> none;
  const auto& in_splits = kind == CallKind::AllToAll ? first.in.counts : none;
  const auto& out_splits = kind == CallKind::AllToAll ? first.out.counts : none;
  const auto sequence = std::make_tuple(static_cast<std::int64_t>(number), is_message(kind));
  const auto names = std::make_tuple(uid, description);
  const int rank = is_message(kind) ? first.root : group_info.rank;
  RECORD_PARAM_COMMS_DATA(sequence, names, inputs, outputs, rank, collective_name(kind),
                          count_elements(inputs), count_elements(outputs), first.dtype, in_splits,
                          out_splits, group_info.ranks[0], stride_of(group_info.ranks),
                          group_info.size());
}

}  // namespace ucc_safe
