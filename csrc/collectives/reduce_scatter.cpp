// Reduce-scatter, a chunk of every rank's part at a time.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_scatter(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const std::size_t most = longest(op.in);
  co_await workspace.choose_shards(most * rounds.size());
  const std::size_t step = workspace.shards->reduce_limit(op.reduction);
  for (std::size_t offset = 0; offset == 0 || offset < most; offset += step) {
    for (int member = 0; member < rounds.size(); ++member) {
      workspace.inputs[member] = window(op.in[member], offset, step);
    }
    co_await workspace.shards->reduce(workspace.inputs, window(op.out[0], offset, step).data(),
                                      workspace.reducer);
  }
}

}  // namespace ucc_safe
