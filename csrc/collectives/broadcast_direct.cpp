// A broadcast in which the root sends its data to every rank.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task broadcast_direct(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const Bytes data = op.out[0];
  const std::size_t chunk_size = rounds.limits().max_shared_bytes;
  for (std::size_t offset = 0; offset == 0 || offset < data.size(); offset += chunk_size) {
    const Bytes chunk = window(data, offset, chunk_size);
    rounds.shared(op.root == rounds.rank() ? chunk : Bytes());
    rounds.expect(op.root, chunk);
    co_await rounds.run();
  }
}

}  // namespace ucc_safe
