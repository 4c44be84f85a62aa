// A medium allreduce or reduce over a network: recursive halving and then doubling, along the Tree.
// A chunk has one slice for each of a node's first few ranks, which works with its like on the
// other nodes.
#include "collectives/algorithms.h"
#include "collectives/pipeline.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMinSlice = 128 * kKiB;
constexpr std::size_t kMaxSlice = 256 * kKiB;

class Halving final : public Pipeline {
 public:
  using Pipeline::Pipeline;

 private:
  std::size_t chunks() const override { return count_chunks(data_.size(), chunk_size_); }

  Task before(Slot& slot) override {
    const Bytes chunk = window(data_, slot.chunk * chunk_size_, chunk_size_);
    const Bytes results = op_.gets_result(network_.rank)
                              ? chunk
                              : Bytes(slot.results.reserve(chunk.size()), chunk.size());
    slot.inputs.clear();
    slot.outputs.clear();
    for (std::size_t slice = 0; slice < slices_; ++slice) {
      slot.inputs.emplace_back(shard_of(chunk, slice, slices_));
      slot.outputs.push_back(shard_of(results, slice, slices_));
    }
    if (!starts_raw_) {
      co_await network_.reduce_on_node(slot.inputs, slot.partials.reserve(kMaxSlice));
    }
  }

  Task across(Slot& slot) override {
    if (std::cmp_less(network_.local_rank, slices_)) {
      co_await reduce(slot, 0, slot.outputs[network_.local_rank]);
    }
  }

  Task after(Slot& slot) override { return network_.share_on_node(slot.outputs); }

  // Completes `piece` of this rank's output, given the sum of the subtree below `level`.
  Task reduce(Slot& slot, std::size_t level, Bytes piece) {
    const Reducer& reducer = network_.reducer;
    const Tree::Join& join = network_.joins[level];
    const int partner = network_.nodes[join.partner][network_.local_rank];
    const bool is_raw = starts_raw_ && level == 0;
    const auto offset_of = [&](Bytes part) {
      return part.data() - slot.outputs[network_.local_rank].data();
    };
    const auto partial_of = [&](Bytes part) {
      return Bytes(slot.partials.reserve(kMaxSlice) + reducer.widened(offset_of(part)),
                   reducer.widened(part.size()));
    };
    const auto sum_of = [&](Bytes part) -> ConstBytes {
      return is_raw ? slot.inputs[0].subspan(offset_of(part), part.size()) : partial_of(part);
    };
    if (!join.receives()) {
      co_await network_.exchange(slot.tag, partner, sum_of(piece), piece);
      co_return;
    }

    // At the root both partners reduce all of the piece, which saves a step for the same bytes.
    const bool is_root = level + 1 == network_.joins.size();
    Bytes kept = piece;
    Bytes given = is_root ? piece : piece.first(0);
    if (!is_root && !join.is_fold) {
      kept = shard_of(piece, join.is_left() ? 0 : 1, 2);
      given = shard_of(piece, join.is_left() ? 1 : 0, 2);
    }
    const Bytes incoming(slot.incoming.reserve(kMaxSlice), sum_of(kept).size());
    co_await network_.exchange(slot.tag, partner, sum_of(given), incoming);
    std::array<const std::byte*, 2> sources{sum_of(kept).data(), incoming.data()};
    if (!join.is_left()) {
      std::swap(sources[0], sources[1]);
    }
    reducer.reduce(Reducer::stage(is_raw, is_root), sources,
                   (is_root ? kept : partial_of(kept)).data(), kept.size());
    if (!is_root) {
      co_await reduce(slot, level + 1, kept);
      co_await network_.exchange(slot.tag, partner, kept, given);
    }
  }

  const Bytes data_ = op_.out[0];
  const std::size_t slices_ = std::clamp<std::size_t>(
      data_.size() / kMinSlice, 1, std::min(network_.smallest_node, Slot::kBytes / kMaxSlice));
  const std::size_t chunk_size_ = slices_ * network_.reducer.fitting(kMaxSlice);
  // After a fold, a rank would have partial results while its partner still has raw data.
  const bool starts_raw_ = network_.sends_raw() && std::has_single_bit(network_.nodes.size());
};

}  // namespace

Task reduce_halving(const Op& op, NetworkWorkspace& network) {
  return run_pipeline<Halving>(op, network);
}

}  // namespace ucc_safe
