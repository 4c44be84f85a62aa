// All-to-all, and gather and scatter as all-to-alls in which most parts are empty.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task all_to_all(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const int self = rounds.rank();
  const std::size_t step = rounds.traits().max_peer_bytes;
  std::size_t most = 0;
  for (std::size_t offset = 0; offset == 0 || offset < most; offset += step) {
    rounds.per_peer();
    for (int member = 0; member < rounds.size(); ++member) {
      rounds.send(member, window(op.in[member], offset, step));
      rounds.expect(member, window(op.out[member], offset, step));
    }
    co_await rounds.run();
    const Bytes kept = window(op.out[self], offset, step);
    copy_bytes(kept.data(), window(op.in[self], offset, kept.size()));
    most = std::ranges::max(workspace.header.all, {}, &Fingerprint::longest_part).longest_part;
  }
}

}  // namespace ucc_safe
