#include "collectives/algorithms.h"

#include "collectives/shards.h"

namespace ucc_safe {
namespace {

// Below these sizes of a message, fewer steps matter more than fewer bytes and copies.
constexpr std::size_t kMinShard = 64 * kKiB;
constexpr std::size_t kMinPart = 16 * kKiB;

bool is_for_library(const Op& op, const Network& network, std::size_t bytes) {
  const Operator name = op.reduction.op;
  return network.engine.has_own_sums() && kernels::is_float(op.reduction.scalar) &&
         (name == Operator::Sum || name == Operator::Avg || name == Operator::PremulSum) &&
         network.reducer.widened(bytes) > Network::kInlineBytes;
}

NetworkAlgorithm& select_reduce(const Op& op, const Network& network) {
  const std::size_t bytes = op.out[0].size();
  if (is_for_library(op, network, bytes)) {
    return reduce_in_library;
  }
  if (!network.can_sum_in_tree()) {
    return bytes * network.size <= kMinShard ? reduce_gathered : reduce_direct;
  }
  if (network.reducer.widened(bytes) <= Network::kInlineBytes) {
    return reduce_inline;
  }
  const bool is_large = bytes > kMinShard * network.size && max_direct_shard(network) >= kMinPart;
  return is_large ? reduce_direct : reduce_halving;
}

NetworkAlgorithm& select_reduce_scatter(const Op& op, const Network& network) {
  if (is_for_library(op, network, longest(op.in) * network.size)) {
    return reduce_in_library;
  }
  const bool is_large = longest(op.in) > kMinPart && max_direct_shard(network) >= kMinPart;
  return is_large ? reduce_direct : reduce_scatter_packed;
}

NetworkAlgorithm& select_gather(const Op& op, const Network& network) {
  const std::size_t bytes = total_size(op.out);
  if (bytes <= Network::kInlineBytes) {
    return gather_inline;
  }
  const bool is_large =
      bytes > std::max(kMinPart * op.out.size(), kMinShard * (network.nodes.size() - 2));
  return is_large ? gather_ring : gather_doubling;
}

}  // namespace

Task barrier(const Op& /*op*/, Workspace& workspace) {
  workspace.rounds.shared({});
  return workspace.rounds.run();
}

Task barrier(const Op& /*op*/, Network& network) { return network.check_with({}, false, 0); }

NodeAlgorithm& select_algorithm(const Op& op, const Workspace& workspace) {
  switch (op.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce:
      return op.out[0].size() <= workspace.rounds.limits().one_shot_bytes ? reduce_one_shot
                                                                          : reduce_sharded;
    case CallKind::ReduceScatter: return reduce_scatter;
    case CallKind::AllGather:
    case CallKind::SparseAllReduce: return all_gather;
    case CallKind::Broadcast: return broadcast_direct;
    case CallKind::AllToAll:
    case CallKind::Gather:
    case CallKind::Scatter: return all_to_all;
    default: return barrier;
  }
}

NetworkAlgorithm& select_algorithm(const Op& op, const Network& network) {
  switch (op.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce: return select_reduce(op, network);
    case CallKind::ReduceScatter: return select_reduce_scatter(op, network);
    case CallKind::AllGather:
    case CallKind::SparseAllReduce:
    case CallKind::Broadcast: return select_gather(op, network);
    case CallKind::AllToAll:
    case CallKind::Gather:
    case CallKind::Scatter: return all_to_all_pairwise;
    default: return barrier;
  }
}

}  // namespace ucc_safe
