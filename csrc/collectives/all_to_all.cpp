// All-to-all, and gather and scatter as all-to-alls in which most parts are empty.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task all_to_all(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const int self = rounds.rank();
  const std::size_t chunk_size = rounds.limits().max_peer_bytes;
  std::size_t longest_size = 0;
  for (std::size_t offset = 0; offset == 0 || offset < longest_size; offset += chunk_size) {
    rounds.per_peer();
    for (int rank = 0; rank < rounds.size(); ++rank) {
      rounds.send(rank, window(op.in[rank], offset, chunk_size));
      rounds.expect(rank, window(op.out[rank], offset, chunk_size));
    }
    co_await rounds.run();
    const Bytes kept = window(op.out[self], offset, chunk_size);
    copy_bytes(kept.data(), window(op.in[self], offset, kept.size()));
    longest_size =
        std::ranges::max(workspace.header.all, {}, &Fingerprint::longest_part).longest_part;
  }
}

}  // namespace ucc_safe
