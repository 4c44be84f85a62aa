// A large allreduce or reduce. Each chunk is split into one shard per rank, which that rank reduces
// and then sends to all ranks or to the root.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_sharded(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const Bytes data = op.out[0];
  const int self = rounds.rank();
  const bool for_all = op.signature.kind == CallKind::AllReduce;
  co_await workspace.choose_shards(data.size());
  const std::size_t shard_limit =
      std::min(workspace.shards->reduce_limit(op.reduction), workspace.shards->all_gather_limit());
  const std::size_t chunk_size = shard_limit * rounds.size();
  for (std::size_t offset = 0; offset < data.size(); offset += chunk_size) {
    workspace.split(window(data, offset, chunk_size));
    // A rank that gets no result must not reduce into its input.
    const Bytes reduced = for_all || op.root == self ? workspace.outputs[self]
                                                     : Bytes(workspace.scratch.reserve(shard_limit),
                                                             workspace.outputs[self].size());
    co_await workspace.shards->reduce(workspace.inputs, reduced.data(), workspace.reducer);
    if (for_all) {
      co_await workspace.shards->all_gather_shards(reduced, workspace.outputs);
      continue;
    }
    rounds.per_peer();
    rounds.send(op.root, reduced);
    for (int rank = 0; op.root == self && rank < rounds.size(); ++rank) {
      rounds.expect(rank, workspace.outputs[rank]);
    }
    co_await rounds.run();
  }
}

}  // namespace ucc_safe
