// A small allreduce or reduce in one round: every rank sends all its data to every other.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_one_shot(const Op& op, Workspace& workspace) {
  Rounds& rounds = workspace.rounds;
  const Bytes data = op.out[0];
  rounds.shared(data);
  rounds.expect_from_all(data.size());
  co_await rounds.run();
  if (op.gets_result(rounds.rank())) {
    workspace.reducer.reduce(kernels::Stage::Whole, rounds.sources(data.data()), data.data(),
                             data.size());
  }
}

}  // namespace ucc_safe
