#include "engines/shm/shm_engine.h"

#include "common/codec.h"
#include "engines/shm/copy.h"
#include "engines/shm/ring_channel.h"

namespace ucc_safe {
namespace {

using shm::Island;
using shm::Layout;
using shm::Slot;

// In a round, each member copies out what it sends and stamps its slot; the others then read that
// in place. What is for one member goes through a cell. A pair has two, and trades them every time,
// so that each writes where it has just read: those lines are in its cache, and cross between the
// cores once each way.
class ShmEngine final : public Engine {
 public:
  explicit ShmEngine(Island island)
      : island_(std::move(island)), channel_(island_), read_last_(island_.size()) {}

  Traits traits() const override {
    Traits traits;
    traits.cell = island_.layout.cell_bytes();
    traits.block = island_.size() == 2 ? traits.cell : Slot::kBytes;
    traits.one_shot = 32 * kKiB / island_.size();
    traits.rings = traits.direct = true;
    return traits;
  }

  Task exchange(Round& round) override {
    publish(round);
    int arrived = 0;
    co_await until([&] {
      while (arrived < island_.size() &&
             slot_of(arrived).round.load(std::memory_order_acquire) == round_) {
        ++arrived;
      }
      return arrived == island_.size();
    });
    collect(round);
  }

  Channel& channel() override { return channel_; }

 private:
  Slot& slot_of(int member) const { return Layout::slot(island_.segments[member], round_); }

  bool uses_cells(const Round& round) const { return !round.shared || island_.size() == 2; }

  std::byte* cell(int from, int to) const {
    const auto [owner, other] = cell_rounds_ % 2 == 0 ? std::pair(from, to) : std::pair(to, from);
    return island_.layout.cell(island_.segments[owner], Layout::index(owner, other));
  }

  void fill_cells(const Round& round) {
    ++cell_rounds_;
    for (int member = 0; member < island_.size(); ++member) {
      if (member != island_.self) {
        const ConstBytes out = round.out[member];
        const std::size_t cached = std::exchange(read_last_[member], round.in[member].size);
        (2 * cached >= out.size() ? copy_bytes : shm::copy_past_caches)(cell(island_.self, member),
                                                                        out);
      }
    }
  }

  void publish(const Round& round) {
    const int self = island_.self;
    ++round_;
    uses_cells(round) ? fill_cells(round)
                      : shm::copy_past_caches(slot_of(self).data, round.out[self]);
    if (round.opening != nullptr) {
      slot_of(self).fingerprint = round.opening->own;
    }
    slot_of(self).round.store(round_, std::memory_order_release);
    for (int member = 0; member < island_.size(); ++member) {
      if (member != self) {
        island_.ring(member);
      }
    }
  }

  void collect(Round& round) const {
    if (round.opening != nullptr) {
      for (int member = 0; member < island_.size(); ++member) {
        round.opening->all[member] = slot_of(member).fingerprint;
      }
      round.opening->check();
    }
    for (int member = 0; member < island_.size(); ++member) {
      if (Round::Inbound& inbound = round.in[member]; member != island_.self) {
        inbound.data = uses_cells(round) ? cell(member, island_.self) : slot_of(member).data;
        if (inbound.into != nullptr) {
          copy_bytes(inbound.into, {inbound.data, inbound.size});
        }
      }
    }
  }

  Island island_;
  shm::RingChannel channel_;
  std::uint64_t round_ = 0;
  std::uint64_t cell_rounds_ = 0;
  std::vector<std::size_t> read_last_;  // from each member's cell
};

struct Advert {
  Segment::Locator segment;
  Segment::Locator doorbell;
  void fields(auto& io) { io(segment, doorbell); }
};

// Who might share memory. Only attaching proves that they do.
Islands likely_islands(const EngineSetup& setup) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> index_of;
  Islands islands;
  for (int rank = 0; rank < setup.party.size(); ++rank) {
    const Host& host = setup.job.member(setup.members[rank]).host;
    const auto [entry, is_new] =
        index_of.try_emplace({host.id, host.process_namespace}, islands.size());
    if (is_new || islands[entry->second].size() == Layout::kMostMembers) {
      entry->second = islands.size();
      islands.emplace_back();
    }
    islands[entry->second].push_back(rank);
  }
  return islands;
}

}  // namespace

Offer make_shm_engine(const EngineSetup& setup) {
  Offer offer{nullptr, likely_islands(setup)};
  if (std::ssize(offer.islands) == setup.party.size()) {
    return {};
  }
  const auto [neighbours, place] = find_island(offer.islands, setup.party.rank);
  if (neighbours.size() == 1) {
    setup.vote.agree();
    setup.vote.agree();
    return offer;
  }

  Island island{place, Layout(static_cast<int>(neighbours.size())), {}, {}};
  Segment own = Segment::create(island.layout.total_bytes());
  const auto adverts =
      setup.vote.exchange(encode(Advert{own.locator(), Doorbell::own_segment().locator()}));
  for (const int neighbour : neighbours) {
    const auto advert = decode<Advert>(adverts[neighbour]);
    try {
      island.doorbells.push_back(Segment::attach(advert.doorbell, sizeof(Doorbell)));
      island.segments.push_back(Segment::attach(advert.segment, island.layout.total_bytes()));
    } catch (const std::runtime_error& error) {
      throw EngineError(
          cat("cannot map the memory of rank ", setup.party.ranks[neighbour], ": ", error.what()));
    }
  }
  setup.vote.agree();
  own.stop_offering();
  island.segments[place] = std::move(own);
  offer.engine = std::make_unique<ShmEngine>(std::move(island));
  if (offer.islands.size() == 1) {
    offer.islands.clear();
  }
  return offer;
}

}  // namespace ucc_safe
