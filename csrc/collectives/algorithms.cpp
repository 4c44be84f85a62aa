#include "collectives/algorithms.h"

namespace ucc_safe {
namespace {

Task barrier(const Op& /*op*/, Workspace& workspace) { return workspace.barrier(); }

}  // namespace

Algorithm& select_algorithm(const Op& op, const Rounds& rounds) {
  const Engine::Traits& traits = rounds.traits();
  switch (op.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce:
      return op.out[0].size() <= traits.one_shot_bytes ? reduce_one_shot : reduce_sharded;
    case CallKind::ReduceScatter: return reduce_scatter;
    case CallKind::AllGather:
    case CallKind::SparseAllReduce: return all_gather;
    case CallKind::Broadcast:
      return traits.single_copy || rounds.size() == 2 || op.out[0].size() < kMinShardedBytes
                 ? broadcast_direct
                 : broadcast_sharded;
    case CallKind::AllToAll:
    case CallKind::Gather:
    case CallKind::Scatter: return all_to_all;
    default: return barrier;
  }
}

}  // namespace ucc_safe
