#include "collectives/workspace.h"

namespace ucc_safe {

Workspace::Workspace(const GroupInfo& group_info, const Topology& topology)
    : rounds(*topology.inter_node.engine, group_info.rank, group_info.size()),
      flat(rounds),
      inputs(group_info.size()),
      outputs(group_info.size()) {
  header.all.resize(group_info.size());
  reducer.header = &header;
  reducer.nodes = &topology.nodes;
  if (!topology.nodes.empty()) {
    hierarchical.emplace(rounds, topology.intra_node.engine.get(), topology.nodes);
  }
}

Task Workspace::barrier() {
  rounds.shared({});
  return rounds.run();
}

Task Workspace::choose_shards(std::size_t bytes) {
  shards = &flat;
  if (hierarchical && bytes >= kMinShardedBytes) {
    shards = &*hierarchical;
    was_hierarchical = true;
    co_await barrier();
  }
}

void Workspace::split(Bytes chunk) {
  const std::size_t shard = round_up(chunk.size(), kCacheLine * outputs.size()) / outputs.size();
  for (std::size_t rank = 0; rank < outputs.size(); ++rank) {
    inputs[rank] = outputs[rank] = window(chunk, rank * shard, shard);
  }
}

}  // namespace ucc_safe
