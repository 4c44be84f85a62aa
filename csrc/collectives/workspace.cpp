#include "collectives/workspace.h"

namespace ucc_safe {

Workspace::Workspace(const GroupInfo& group_info, const Topology& topology)
    : rounds(dynamic_cast<NodeEngine&>(*topology.inter_node.engine), group_info.rank,
             group_info.size()),
      inputs(group_info.size()),
      outputs(group_info.size()) {
  header.all.resize(group_info.size());
}

Task Workspace::reduce_shards(std::byte* out) {
  const ConstBytes own = inputs[rounds.rank()];
  rounds.per_peer();
  rounds.expect_from_all(own.size());
  for (int rank = 0; rank < rounds.size(); ++rank) {
    rounds.send(rank, inputs[rank]);
  }
  co_await rounds.run();
  reducer.reduce(kernels::Stage::Whole, rounds.sources(own.data()), out, own.size());
}

Task Workspace::gather_shards(ConstBytes own) {
  rounds.shared(own);
  for (int rank = 0; rank < rounds.size(); ++rank) {
    rounds.expect(rank, outputs[rank]);
  }
  co_await rounds.run();
  copy_bytes(outputs[rounds.rank()].data(), own);
}

}  // namespace ucc_safe
