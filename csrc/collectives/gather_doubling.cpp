// A medium allgather over a network: recursive doubling among one rank per node, on a copy that is
// packed by node. For a broadcast, that is a binomial tree.
#include "collectives/algorithms.h"
#include "collectives/pipeline.h"

namespace ucc_safe {
namespace {

class Doubling final : public Pipeline {
 public:
  using Pipeline::Pipeline;

 private:
  std::size_t chunks() const override { return count_chunks(longest(op_.out), part_size_); }

  // Sets `slot.outputs` to each node's block of the packed copy.
  Task before(Slot& slot) override {
    std::byte* next =
        slot.results.reserve(std::min(part_size_ * op_.out.size(), total_size(op_.out)));
    std::vector<Bytes> own_parts;
    slot.outputs.clear();
    for (int node = 0; node < std::ssize(network_.nodes); ++node) {
      std::byte* const first = next;
      for (const int rank : network_.nodes[node]) {
        const Bytes packed(next, part_of(slot, rank).size());
        next += packed.size();
        if (node == network_.node) {
          own_parts.push_back(packed);
        }
      }
      slot.outputs.emplace_back(first, next);
    }
    copy_bytes(own_parts[network_.local_rank].data(), input_of(slot));
    co_await network_.share_on_node(own_parts);
  }

  Task across(Slot& slot) override {
    if (network_.local_rank > 0) {
      co_return;
    }
    for (const Tree::Join& join : network_.joins) {
      co_await exchange(slot, join, join.sends() ? blocks(slot, join.own) : Bytes(),
                        join.receives() ? blocks(slot, join.sibling) : Bytes());
    }
    if (const Tree::Join& first = network_.joins[0]; first.is_fold) {
      const Bytes all = all_blocks(slot);
      co_await exchange(slot, first, first.is_left() ? all : Bytes(),
                        first.is_left() ? Bytes() : all);
    }
  }

  Task after(Slot& slot) override {
    const Bytes all = all_blocks(slot);
    co_await network_.share_on_node({&all, 1});
    const std::byte* next = all.data();
    for (const std::vector<int>& node : network_.nodes) {
      for (const int rank : node) {
        const Bytes part = part_of(slot, rank);
        copy_bytes(part.data(),
                   rank == network_.rank ? input_of(slot) : ConstBytes(next, part.size()));
        next += part.size();
      }
    }
  }

  Task exchange(const Slot& slot, const Tree::Join& join, ConstBytes out, Bytes in) {
    return network_.exchange(slot.tag, network_.nodes[join.partner][0], out, in);
  }

  Bytes part_of(const Slot& slot, int rank) const {
    return window(op_.gathered_part(rank), slot.chunk * part_size_, part_size_);
  }
  ConstBytes input_of(const Slot& slot) const {
    return window(op_.gathered_input(network_.rank), slot.chunk * part_size_, part_size_);
  }
  static Bytes blocks(const Slot& slot, Tree::Range nodes) {
    return {slot.outputs[nodes.first].begin(), slot.outputs[nodes.end - 1].end()};
  }
  static Bytes all_blocks(const Slot& slot) {
    return blocks(slot, {0, static_cast<int>(slot.outputs.size())});
  }

  const std::size_t part_size_ = std::clamp(Slot::kBytes / op_.out.size(), kCacheLine, 256 * kKiB);
};

}  // namespace

Task gather_doubling(const Op& op, Network& network) { return run_pipeline<Doubling>(op, network); }

}  // namespace ucc_safe
