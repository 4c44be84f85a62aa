// The steps of large collectives over a network, on a chunk that has one shard per rank. Each shard
// has a proxy on every node, so all ranks share the work, and nodes may differ in size.
#pragma once

#include "collectives/network.h"

namespace ucc_safe {

// The largest shard that the first two steps accept.
std::size_t max_direct_shard(const Network& network);

// Each proxy reduces its node's `slot.inputs`, and replaces them there with the partial results.
Task reduce_on_proxies(Network& network, Network::Slot& slot);
// The proxies send those straight to each shard's owner, which reduces them into `out`.
Task reduce_on_owners(Network& network, Network::Slot& slot, Bytes out);

// Each of `slot.outputs` travels from its owner around the ring of its proxies.
Task pass_around_ring(Network& network, Network::Slot& slot);
// The proxies copy them to the other ranks of their nodes.
Task share_from_proxies(Network& network, Network::Slot& slot);

}  // namespace ucc_safe
