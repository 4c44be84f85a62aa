// The engines that serve a group, and which of its ranks share a node.
#pragma once

#include <map>
#include <string>

#include "engines/engine.h"

namespace ucc_safe {

// For each node, the group ranks that share memory there, in ascending order.
using Nodes = std::vector<std::vector<int>>;

struct Topology {
  struct NamedEngine {
    std::string name;
    std::unique_ptr<Engine> engine;
  };

  NamedEngine inter_node;  // reaches all ranks
  NamedEngine intra_node;  // reaches this rank's node; no engine if the rank is alone there
  Nodes nodes;             // empty unless the group uses both engines
  Nodes hosts;             // what `nodes` would be with shared memory; they fix the order of sums
  std::map<std::string, std::string> declined;  // the reason, by EngineFactory::label
  Drainables drainables;                        // the Transports of device tensors
};

// The ranks on the node of `rank`, and its index among them.
inline std::pair<const std::vector<int>&, int> find_node(const Nodes& nodes, int rank) {
  const auto& node = *std::ranges::find_if(nodes, [&](auto& one) { return contains(one, rank); });
  return {node, index_of(node, rank)};
}

}  // namespace ucc_safe
