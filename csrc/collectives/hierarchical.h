// Shares that cross the network once a host, not once a rank.
#pragma once

#include <optional>

#include "collectives/shards.h"
#include "common/scratch.h"
#include "engines/topology.h"

namespace ucc_safe {

// On every island, each share has one proxy: its owner on the owner's island, and elsewhere the
// island's members in turn. Proxies reduce their island's contributions and send the unrounded
// result to the owner; on the way back they receive its share and pass it round. All ranks work,
// and islands need not be equal.
class TwoLevelShares final : public Shares {
 public:
  // `near` serves this rank's island, and is null if the rank is alone there.
  TwoLevelShares(Rounds& wide, Engine* near, const Islands& islands);

  std::size_t reduce_limit(const kernels::Reduction& reduction) const override;
  std::size_t spread_limit() const override { return wide_.traits().cell; }
  Task reduce(const std::vector<ConstBytes>& shares, std::byte* out,
              const Arithmetic& arithmetic) override;
  Task spread(ConstBytes own, const std::vector<Bytes>& shares) override;

 private:
  static constexpr int kNobody = -1;

  // The share that each neighbour is the proxy of, or kNobody.
  using Wave = std::vector<int>;

  Task reduce_on_island(const Wave& wave, const std::vector<ConstBytes>& shares, std::byte* partial,
                        const Arithmetic& arithmetic);
  Task spread_on_island(const Wave& wave, const std::vector<Bytes>& shares);

  Rounds& wide_;
  std::optional<Rounds> near_;
  std::vector<int> neighbours_;  // this rank's island
  int place_ = 0;                // this rank's, among them
  std::vector<Wave> waves_;  // together they name every share once; the first is the island's own
  std::vector<int> own_proxies_;  // of this rank's share, by island
  Scratch partials_;
  std::vector<const std::byte*> sources_;
};

}  // namespace ucc_safe
