// Shares that cross the network once a host, not once a rank.
#pragma once

#include <optional>

#include "bootstrap/store_client.h"
#include "collectives/shards.h"
#include "common/scratch.h"
#include "engines/topology.h"

namespace ucc_safe {

// On every island, each share has one proxy: its owner on the owner's island, and elsewhere the
// island's members in turn. Proxies reduce their island's contributions and send the unrounded
// result to the owner; on the way back they receive its share and pass it round. All ranks work,
// and islands need not be equal.
class HierarchicalShards final : public Shards {
 public:
  // `near` serves this rank's island, and is null if the rank is alone there.
  HierarchicalShards(Rounds& inter_node, Engine* intra_node, const Nodes& nodes);

  std::size_t reduce_limit(const kernels::Reduction& reduction) const override;
  std::size_t all_gather_limit() const override { return inter_node_.traits().max_peer_bytes; }
  Task reduce(const std::vector<ConstBytes>& shards, std::byte* out,
              const Reducer& reducer) override;
  Task all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) override;

 private:
  static constexpr int kNobody = -1;

  // The share that each neighbour is the proxy of, or kNobody.
  using Wave = std::vector<int>;

  Task reduce_on_node(const Wave& wave, const std::vector<ConstBytes>& shards, std::byte* partial,
                      const Reducer& reducer);
  Task all_gather_on_node(const Wave& wave, const std::vector<Bytes>& shards);

  Rounds& inter_node_;
  std::optional<Rounds> intra_node_;
  std::vector<int> neighbours_;  // this rank's island
  int place_ = 0;                // this rank's, among them
  std::vector<Wave> waves_;  // together they name every share once; the first is the island's own
  std::vector<int> own_proxies_;  // of this rank's share, by island
  Scratch partials_;
  std::vector<const std::byte*> sources_;
};

}  // namespace ucc_safe
