// A large allreduce or reduce. Each chunk is split into one shard per rank, which that rank reduces
// and then sends to all ranks or to the root.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_sharded(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const Bytes data = op.out[0];
  const int self = rounds.rank();
  const bool for_all = op.signature.kind == CallKind::AllReduce;
  const std::size_t shard_limit =
      std::min(rounds.limits().max_peer_bytes, rounds.limits().max_shared_bytes);
  const std::size_t chunk_size = shard_limit * rounds.size();
  for (std::size_t offset = 0; offset < data.size(); offset += chunk_size) {
    for (int rank = 0; rank < rounds.size(); ++rank) {
      workspace.inputs[rank] = workspace.outputs[rank] =
          shard_of(window(data, offset, chunk_size), rank, rounds.size());
    }
    // A rank that gets no result must not reduce into its input.
    const Bytes reduced = op.gets_result(self) ? workspace.outputs[self]
                                               : Bytes(workspace.scratch.reserve(shard_limit),
                                                       workspace.outputs[self].size());
    co_await workspace.reduce_shards(reduced.data());
    if (for_all) {
      co_await workspace.gather_shards(reduced);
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
