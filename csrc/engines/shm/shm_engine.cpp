#include "engines/shm/shm_engine.h"

#include "common/codec.h"
#include "engines/shm/copy.h"
#include "engines/shm/ring_channel.h"

namespace ucc_safe {
namespace {

using shm::Layout;
using shm::Node;
using shm::Slot;

// In a round, each rank copies its outgoing data to shared memory and writes the round's number to
// its slot. Peers then read the data in place.
//
// Data for all ranks goes in the slot, and data for one peer in a pair buffer. Each pair of ranks
// has two buffers and swaps them every round, so a rank writes to the one that it has just read.
// Those cache lines are already in its cache, and cross between the cores once in each direction.
class ShmEngine final : public NodeEngine {
 public:
  explicit ShmEngine(Node node)
      : node_(std::move(node)), channel_(node_), last_read_sizes_(node_.size()) {}

  Limits limits() const override {
    const std::size_t pair_bytes = node_.layout.pair_buffer_bytes();
    return {.max_peer_bytes = pair_bytes,
            .max_shared_bytes = node_.size() == 2 ? pair_bytes : Slot::kBytes,
            .one_shot_bytes = 32 * kKiB / node_.size()};
  }

  Task exchange(Round& round) override {
    publish(round);
    int arrived = 0;
    co_await until([&] {
      while (arrived < node_.size() &&
             slot_of(arrived).round.load(std::memory_order_acquire) == round_) {
        ++arrived;
      }
      return arrived == node_.size();
    });
    collect(round);
  }

  Channel& channel() override { return channel_; }

 private:
  Slot& slot_of(int member) const { return Layout::slot(node_.segments[member], round_); }

  bool uses_pair_buffers(const Round& round) const { return !round.shared || node_.size() == 2; }

  std::byte* pair_buffer(int from, int to) const {
    const auto [owner, other] = pair_rounds_ % 2 == 0 ? std::pair(from, to) : std::pair(to, from);
    return node_.layout.pair_buffer(node_.segments[owner], Layout::index(owner, other));
  }

  void fill_pair_buffers(const Round& round) {
    ++pair_rounds_;
    for (int member = 0; member < node_.size(); ++member) {
      if (member != node_.self) {
        const ConstBytes out = round.out[member];
        const std::size_t cached = std::exchange(last_read_sizes_[member], round.in[member].size);
        const auto copy = 2 * cached >= out.size() ? copy_bytes : shm::copy_non_temporal;
        copy(pair_buffer(node_.self, member), out);
      }
    }
  }

  void publish(const Round& round) {
    const int self = node_.self;
    ++round_;
    if (uses_pair_buffers(round)) {
      fill_pair_buffers(round);
    } else {
      shm::copy_non_temporal(slot_of(self).data, round.out[self]);
    }
    if (round.header != nullptr) {
      slot_of(self).fingerprint = round.header->own;
    }
    slot_of(self).round.store(round_, std::memory_order_release);
    for (int member = 0; member < node_.size(); ++member) {
      if (member != self) {
        node_.wake(member);
      }
    }
  }

  void collect(Round& round) const {
    if (round.header != nullptr) {
      for (int member = 0; member < node_.size(); ++member) {
        round.header->all[member] = slot_of(member).fingerprint;
      }
      round.header->check();
    }
    for (int member = 0; member < node_.size(); ++member) {
      if (Round::Inbound& inbound = round.in[member]; member != node_.self) {
        inbound.data =
            uses_pair_buffers(round) ? pair_buffer(member, node_.self) : slot_of(member).data;
        if (inbound.into != nullptr) {
          copy_bytes(inbound.into, {inbound.data, inbound.size});
        }
      }
    }
  }

  Node node_;
  shm::RingChannel channel_;
  std::uint64_t round_ = 0;
  std::uint64_t pair_rounds_ = 0;
  std::vector<std::size_t> last_read_sizes_;  // bytes read from each peer's pair buffer last time
};

struct SegmentInfo {
  Segment::Locator segment;
  Segment::Locator doorbell;
  void fields(auto& io) { io(segment, doorbell); }
};

}  // namespace

EngineResult make_shm_engine(const EngineSetup& setup) {
  EngineResult result{nullptr, group_by_host(setup)};
  if (std::ssize(result.nodes) == setup.group_info.size()) {
    return {};
  }
  const auto [neighbours, local_rank] = find_node(result.nodes, setup.group_info.rank);
  if (neighbours.size() == 1) {
    // Join the two votes that the other ranks hold below.
    setup.vote.agree();
    setup.vote.agree();
    return result;
  }

  Node node{local_rank, Layout(static_cast<int>(neighbours.size())), {}, {}};
  Segment own = Segment::create(node.layout.total_bytes());
  const auto infos =
      setup.vote.exchange(encode(SegmentInfo{own.locator(), Doorbell::own_segment().locator()}));
  for (const int neighbour : neighbours) {
    const auto info = decode<SegmentInfo>(infos[neighbour]);
    try {
      node.doorbells.push_back(Segment::attach(info.doorbell, sizeof(Doorbell)));
      node.segments.push_back(Segment::attach(info.segment, node.layout.total_bytes()));
    } catch (const std::runtime_error& error) {
      throw EngineError(cat("cannot map the memory of rank ", setup.group_info.ranks[neighbour],
                            ": ", error.what()));
    }
  }
  setup.vote.agree();
  own.close_file();
  node.segments[local_rank] = std::move(own);
  result.engine = std::make_unique<ShmEngine>(std::move(node));
  if (result.nodes.size() == 1) {
    result.nodes.clear();
  }
  return result;
}

}  // namespace ucc_safe
