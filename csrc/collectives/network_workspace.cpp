#include "collectives/network_workspace.h"

#include "collectives/algorithms.h"

namespace ucc_safe {
namespace {

Nodes one_rank_each(std::size_t size) {
  return transformed(indices(size), [](int rank) { return std::vector{rank}; });
}

}  // namespace

NetworkWorkspace::NetworkWorkspace(const GroupInfo& group_info, const Topology& topology)
    : engine(dynamic_cast<NetworkEngine&>(*topology.inter_node.engine)),
      rank(group_info.rank),
      size(group_info.size()),
      nodes(topology.nodes.empty() ? one_rank_each(size) : topology.nodes),
      reducer(header, topology.nodes.empty() ? topology.hosts : one_rank_each(nodes.size())),
      nodes_are_hosts_(nodes.size() == topology.hosts.size()),
      local_ranks_(size) {
  for (int at = 0; at < std::ssize(nodes); ++at) {
    smallest_node = std::min(smallest_node, nodes[at].size());
    for (int index = 0; index < std::ssize(nodes[at]); ++index) {
      local_ranks_[nodes[at][index]] = index;
      node = nodes[at][index] == rank ? at : node;
    }
  }
  local_rank = local_ranks_[rank];
  const std::size_t own_size = nodes[node].size();
  for (const std::span<const int> ranks : nodes) {
    most_batches += round_up(ranks.size(), smallest_node) / smallest_node;
    for (std::size_t first = 0; first < ranks.size(); first += own_size) {
      batches.push_back(window(ranks, first, own_size));
    }
  }
  joins = Tree(static_cast<int>(nodes.size())).joins(node);
  header.all.resize(own_size);
  if (own_size > 1) {
    rounds_ = std::make_unique<Rounds>(dynamic_cast<NodeEngine&>(*topology.intra_node.engine),
                                       local_rank, static_cast<int>(own_size));
  }
}

Task NetworkWorkspace::transfer(const Step& step) {
  if (!step.empty()) {
    co_await engine.transfer(step);
  }
}

Task NetworkWorkspace::exchange(int tag, int peer, ConstBytes out, Bytes in) {
  Step step{tag};
  step.send(peer, out);
  step.receive(peer, in);
  co_await transfer(step);
}

Task NetworkWorkspace::run_round() {
  Task round = rounds_->run();
  while (!round.done()) {
    co_await until([&] {
      engine.poll_if_idle();
      return round.step();
    });
  }
}

Task NetworkWorkspace::reduce_on_node(std::span<const ConstBytes> parts, std::byte* partial) {
  if (!rounds_) {
    reducer.widen(parts[0], partial);
    co_return;
  }
  const std::size_t step = rounds_->limits().max_peer_bytes;
  for (std::size_t offset = 0; offset < longest(parts); offset += step) {
    const ConstBytes own =
        local_rank < std::ssize(parts) ? window(parts[local_rank], offset, step) : ConstBytes();
    rounds_->per_peer();
    rounds_->expect_from_all(own.size());
    for (int index = 0; index < std::ssize(parts); ++index) {
      rounds_->send(index, window(parts[index], offset, step));
    }
    co_await run_round();
    if (!own.empty()) {
      reducer.reduce(kernels::Stage::First, rounds_->sources(own.data()),
                     partial + reducer.widened(offset), own.size());
    }
  }
}

Task NetworkWorkspace::share_on_node(std::span<const Bytes> parts) {
  if (!rounds_) {
    co_return;
  }
  const std::size_t step = rounds_->limits().max_shared_bytes;
  for (std::size_t offset = 0; offset < longest(parts); offset += step) {
    rounds_->shared(local_rank < std::ssize(parts) ? window(parts[local_rank], offset, step)
                                                   : Bytes());
    for (int index = 0; index < std::ssize(parts); ++index) {
      rounds_->expect(index, window(parts[index], offset, step));
    }
    co_await run_round();
  }
}

}  // namespace ucc_safe
