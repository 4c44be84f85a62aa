// Reduce-scatter, a chunk of every rank's part at a time.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_scatter(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const std::size_t longest_size = longest(op.in);
  co_await workspace.choose_shards(longest_size * rounds.size());
  const std::size_t chunk_size = workspace.shards->reduce_limit(op.reduction);
  for (std::size_t offset = 0; offset == 0 || offset < longest_size; offset += chunk_size) {
    for (int rank = 0; rank < rounds.size(); ++rank) {
      workspace.inputs[rank] = window(op.in[rank], offset, chunk_size);
    }
    co_await workspace.shards->reduce(
        workspace.inputs, window(op.out[0], offset, chunk_size).data(), workspace.reducer);
  }
}

}  // namespace ucc_safe
