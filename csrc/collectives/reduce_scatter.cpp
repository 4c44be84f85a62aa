// Reduce-scatter, a chunk of every rank's part at a time.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_scatter(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const std::size_t longest_size = longest(op.in);
  const std::size_t chunk_size = rounds.limits().max_peer_bytes;
  for (std::size_t offset = 0; offset == 0 || offset < longest_size; offset += chunk_size) {
    for (int rank = 0; rank < rounds.size(); ++rank) {
      workspace.inputs[rank] = window(op.in[rank], offset, chunk_size);
    }
    co_await workspace.reduce_shards(window(op.out[0], offset, chunk_size).data());
  }
}

}  // namespace ucc_safe
