// The algorithms of the collectives, each in a file of its own, and the table that selects one.
#pragma once

#include "collectives/op.h"
#include "collectives/workspace.h"

namespace ucc_safe {

// Moves and reduces the data of one Op. The ranks' calls are compared in its first round, so it
// must run one round even if there is no data.
using Algorithm = Task(const Op& op, Workspace& workspace);

Algorithm reduce_one_shot, reduce_sharded, reduce_scatter, all_gather, broadcast_direct,
    broadcast_sharded, all_to_all;

// The choice depends only on facts that all ranks agree on.
Algorithm& select_algorithm(const Op& op, const Rounds& rounds);

template <typename Part>
std::size_t longest(const std::vector<Part>& parts) {
  return std::ranges::max(parts, {}, &Part::size).size();
}

}  // namespace ucc_safe
