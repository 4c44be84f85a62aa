// A large broadcast over a network. The root sends each shard to one rank, which passes it on.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task broadcast_sharded(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const Bytes data = op.out[0];
  const int self = rounds.rank();
  co_await workspace.choose_shards(data.size());
  const std::size_t chunk_size = rounds.traits().max_peer_bytes * rounds.size();
  for (std::size_t offset = 0; offset < data.size(); offset += chunk_size) {
    workspace.split(window(data, offset, chunk_size));
    rounds.per_peer();
    rounds.expect(op.root, workspace.outputs[self]);
    for (int rank = 0; op.root == self && rank < rounds.size(); ++rank) {
      rounds.send(rank, workspace.inputs[rank]);
    }
    co_await rounds.run();
    // The root's tensor is read-only, so the root receives the allgather into scratch memory.
    if (op.root == self) {
      std::byte* const sink = workspace.scratch.reserve(chunk_size);
      for (int rank = 0; rank < rounds.size(); ++rank) {
        workspace.outputs[rank] = {
            sink + (workspace.inputs[rank].data() - workspace.inputs[0].data()),
            workspace.inputs[rank].size()};
      }
    }
    co_await workspace.shards->all_gather_shards(workspace.inputs[self], workspace.outputs);
  }
}

}  // namespace ucc_safe
