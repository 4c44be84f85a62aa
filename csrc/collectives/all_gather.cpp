// Allgather, a chunk of every rank's part at a time.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task all_gather(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const std::size_t longest_size = longest(op.out);
  co_await workspace.choose_shards(longest_size * rounds.size());
  const std::size_t chunk_size = workspace.shards->all_gather_limit();
  for (std::size_t offset = 0; offset == 0 || offset < longest_size; offset += chunk_size) {
    for (int rank = 0; rank < rounds.size(); ++rank) {
      workspace.outputs[rank] = window(op.out[rank], offset, chunk_size);
    }
    co_await workspace.shards->all_gather_shards(window(op.in[0], offset, chunk_size),
                                                 workspace.outputs);
  }
}

}  // namespace ucc_safe
