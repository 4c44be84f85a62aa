// All-to-all, gather and scatter over a network. A chunk is a window of the parts for a few peers,
// which bounds the messages in flight.
#include "collectives/algorithms.h"
#include "collectives/pipeline.h"

namespace ucc_safe {
namespace {

constexpr int kPeersAtOnce = 32;

class Pairwise final : public Pipeline {
 public:
  using Pipeline::Pipeline;

 private:
  // Ranks differ in this, but the two ends of a pair give their messages the same chunks.
  std::size_t chunks() const override {
    return batches_ * count_chunks(std::max(longest(op_.in), longest(op_.out)), part_size_);
  }

  Task before(Slot& slot) override {
    if (slot.chunk % batches_ == 0) {
      const Bytes kept = part_of(slot, op_.out[network_.rank]);
      copy_bytes(kept.data(), window(part_of(slot, op_.in[network_.rank]), 0, kept.size()));
    }
    co_return;
  }

  Task across(Slot& slot) override {
    const int ranks = network_.size;
    const int first = 1 + static_cast<int>(slot.chunk % batches_) * kPeersAtOnce;
    Step step{slot.tag};
    for (int distance = first; distance < std::min(first + kPeersAtOnce, ranks); ++distance) {
      const int to = (network_.rank + distance) % ranks;
      const int from = (network_.rank + ranks - distance) % ranks;
      step.send(to, part_of(slot, op_.in[to]));
      step.receive(from, part_of(slot, op_.out[from]));
    }
    co_await network_.transfer(step);
  }

  template <typename View>
  View part_of(const Slot& slot, View whole) const {
    return window(whole, slot.chunk / batches_ * part_size_, part_size_);
  }

  const std::size_t batches_ = count_chunks(network_.size - 1, kPeersAtOnce);
  const std::size_t part_size_ = Slot::kBytes / std::clamp(network_.size, 2, kPeersAtOnce);
};

}  // namespace

Task all_to_all_pairwise(const Op& op, NetworkWorkspace& network) {
  return run_pipeline<Pairwise>(op, network);
}

}  // namespace ucc_safe
