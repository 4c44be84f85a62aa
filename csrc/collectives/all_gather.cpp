// Allgather, a chunk of every rank's part at a time.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task all_gather(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const std::size_t most = longest(op.out);
  co_await workspace.choose_shards(most * rounds.size());
  const std::size_t step = workspace.shards->all_gather_limit();
  for (std::size_t offset = 0; offset == 0 || offset < most; offset += step) {
    for (int member = 0; member < rounds.size(); ++member) {
      workspace.outputs[member] = window(op.out[member], offset, step);
    }
    co_await workspace.shards->all_gather_shards(window(op.in[0], offset, step), workspace.outputs);
  }
}

}  // namespace ucc_safe
