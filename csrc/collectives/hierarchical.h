// Reduces and gathers within each node first, so that data crosses the network once per node
// instead of once per rank.
#pragma once

#include <optional>

#include "bootstrap/store_client.h"
#include "collectives/shards.h"
#include "common/scratch.h"
#include "engines/topology.h"

namespace ucc_safe {

// Each shard has one proxy rank on every node: its owner on the owner's node, and elsewhere a rank
// chosen round-robin. A proxy reduces its node's inputs and sends the unrounded result to the
// owner. In the allgather, it receives the owner's shard and shares it within its node. All ranks
// do part of the work, and nodes may differ in size.
class HierarchicalShards final : public Shards {
 public:
  // `intra_node` is null if this rank is alone on its node.
  HierarchicalShards(Rounds& inter_node, Engine* intra_node, const Nodes& nodes);

  std::size_t reduce_limit(const kernels::Reduction& reduction) const override;
  std::size_t all_gather_limit() const override { return inter_node_.traits().max_peer_bytes; }
  Task reduce(const std::vector<ConstBytes>& shards, std::byte* out, Reducer& reducer) override;
  Task all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) override;

 private:
  static constexpr int kNobody = -1;

  // Shards that a node handles in one round: for each local rank, the owner of the shard that it is
  // the proxy for, or kNobody.
  using Batch = std::vector<int>;

  Task reduce_on_node(const Batch& batch, const std::vector<ConstBytes>& shards, std::byte* partial,
                      const Reducer& reducer);
  Task all_gather_on_node(const Batch& batch, const std::vector<Bytes>& shards);

  Rounds& inter_node_;
  std::optional<Rounds> intra_node_;
  std::vector<int> node_ranks_;  // the ranks on this node
  int local_rank_ = 0;           // this rank's index in node_ranks_
  // Each shard is in exactly one. The first holds the node's own shards.
  std::vector<Batch> batches_;
  std::vector<int> own_proxies_;  // the proxies for this rank's shard, by node
  Scratch partials_;
  std::vector<const std::byte*> sources_;
};

}  // namespace ucc_safe
