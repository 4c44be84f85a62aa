#include "collectives/shards.h"

#include "collectives/algorithms.h"

namespace ucc_safe {

std::size_t max_direct_shard(const NetworkWorkspace& network) {
  const std::size_t room = Slot::kBytes / network.most_batches;
  return network.sends_raw() ? std::max(round_down(room, kCacheLine), kCacheLine)
                             : network.reducer.fitting(room);
}

Task reduce_on_proxies(NetworkWorkspace& network, Slot& slot) {
  if (network.sends_raw()) {
    co_return;
  }
  std::byte* partial =
      slot.partials.reserve(network.batches.size() * network.reducer.widened(longest(slot.inputs)));
  for (const std::span<const int> owners : network.batches) {
    const std::vector<ConstBytes> parts = pick(slot.inputs, owners);
    co_await network.reduce_on_node(parts, partial);
    if (network.local_rank < std::ssize(owners)) {
      ConstBytes& input = slot.inputs[owners[network.local_rank]];
      input = {partial, network.reducer.widened(input.size())};
      partial += input.size();
    }
  }
}

Task reduce_on_owners(NetworkWorkspace& network, Slot& slot, Bytes out) {
  const int nodes = static_cast<int>(network.nodes.size());
  const ConstBytes own = slot.inputs[network.rank];
  std::byte* const incoming = slot.incoming.reserve(own.size() * nodes);
  std::vector<const std::byte*> sources(nodes, own.data());
  // One distance at a time, so that each link carries one flow and none has to wait for a busier
  // one.
  for (int distance = 1; distance < nodes; ++distance) {
    Step step{slot.tag};
    for (const int owner : network.nodes[(network.node + distance) % nodes]) {
      if (network.proxy(owner, network.node) == network.rank) {
        step.send(owner, slot.inputs[owner]);
      }
    }
    const int from = (network.node + nodes - distance) % nodes;
    const Bytes source(incoming + from * own.size(), own.size());
    step.receive(network.proxy(network.rank, from), source);
    sources[from] = source.data();
    co_await network.transfer(step);
  }
  network.reducer.reduce_in_order(network.sends_raw(), sources, out.data(), out.size());
}

Task pass_around_ring(NetworkWorkspace& network, Slot& slot) {
  const int nodes = static_cast<int>(network.nodes.size());
  const auto behind = [&](int distance) { return (network.node + nodes - distance) % nodes; };
  const auto is_mine = [&](int owner) {
    return network.proxy(owner, network.node) == network.rank;
  };
  for (int distance = 0; distance < nodes - 1; ++distance) {
    Step step{slot.tag};
    for (const int owner : network.nodes[behind(distance)]) {
      if (is_mine(owner)) {
        step.send(network.proxy(owner, behind(-1)), slot.outputs[owner]);
      }
    }
    for (const int owner : network.nodes[behind(distance + 1)]) {
      if (is_mine(owner)) {
        step.receive(network.proxy(owner, behind(1)), slot.outputs[owner]);
      }
    }
    if (!step.empty()) {
      co_await network.engine.transfer(step);
    }
  }
}

Task share_from_proxies(NetworkWorkspace& network, Slot& slot) {
  if (network.nodes[network.node].size() == 1) {
    co_return;
  }
  for (const std::span<const int> owners : network.batches) {
    const std::vector<Bytes> parts = pick(slot.outputs, owners);
    co_await network.share_on_node(parts);
  }
}

}  // namespace ucc_safe
