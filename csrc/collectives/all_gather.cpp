// Allgather, a chunk of every rank's part at a time.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task all_gather(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const std::size_t longest_size = longest(op.out);
  const std::size_t chunk_size = rounds.limits().max_shared_bytes;
  for (std::size_t offset = 0; offset == 0 || offset < longest_size; offset += chunk_size) {
    for (int rank = 0; rank < rounds.size(); ++rank) {
      workspace.outputs[rank] = window(op.out[rank], offset, chunk_size);
    }
    co_await workspace.gather_shards(window(op.in[0], offset, chunk_size));
  }
}

}  // namespace ucc_safe
