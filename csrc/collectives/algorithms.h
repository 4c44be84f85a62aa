// The algorithms of the collectives, and the tables that select one.
#pragma once

#include "collectives/network.h"
#include "collectives/op.h"
#include "collectives/workspace.h"

namespace ucc_safe {

// An algorithm moves and reduces the data of one Op. It is chosen from facts that all ranks agree
// on. On one node, calls are compared in its first round, so it must run one even without data.
using NodeAlgorithm = Task(const Op& op, Workspace& workspace);

NodeAlgorithm barrier, reduce_one_shot, reduce_sharded, reduce_scatter, all_gather,
    broadcast_direct, all_to_all;

NodeAlgorithm& select_algorithm(const Op& op, const Workspace& workspace);

// Over a network, it must start with the check. Those named gather_ serve allgather and broadcast.
using NetworkAlgorithm = Task(const Op& op, Network& network);

NetworkAlgorithm barrier, reduce_inline, reduce_halving, reduce_direct, reduce_gathered,
    reduce_scatter_packed, reduce_in_library, gather_inline, gather_doubling, gather_ring,
    all_to_all_pairwise;

NetworkAlgorithm& select_algorithm(const Op& op, const Network& network);

template <typename Parts>
std::size_t longest(const Parts& parts) {
  return std::ranges::max(parts, {}, &Parts::value_type::size).size();
}

template <typename Parts>
std::size_t total_size(const Parts& parts) {
  std::size_t total = 0;
  for (const ConstBytes part : parts) {
    total += part.size();
  }
  return total;
}

// One of `count` nearly equal shards of `whole`.
inline Bytes shard_of(Bytes whole, std::size_t index, std::size_t count) {
  const std::size_t size = round_up(whole.size(), kCacheLine * count) / count;
  return window(whole, index * size, size);
}

}  // namespace ucc_safe
