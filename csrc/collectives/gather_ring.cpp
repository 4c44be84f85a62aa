// A large allgather over a network, around a ring of the nodes. For a broadcast, that is a chain.
#include "collectives/algorithms.h"
#include "collectives/pipeline.h"
#include "collectives/shards.h"

namespace ucc_safe {
namespace {

class Ring final : public Pipeline {
 public:
  using Pipeline::Pipeline;

 private:
  std::size_t chunks() const override { return count_chunks(longest(op_.out), shard_size_); }

  Task before(Slot& slot) override {
    const std::size_t offset = slot.chunk * shard_size_;
    slot.outputs.resize(network_.size);
    for (int rank = 0; rank < network_.size; ++rank) {
      slot.outputs[rank] = window(op_.gathered_part(rank), offset, shard_size_);
    }
    copy_bytes(slot.outputs[network_.rank].data(),
               window(op_.gathered_input(network_.rank), offset, shard_size_));
    co_return;
  }

  Task across(Slot& slot) override { return pass_around_ring(network_, slot); }
  Task after(Slot& slot) override { return share_from_proxies(network_, slot); }

  // The links of a chain idle while it fills, so a longer one needs more chunks.
  const std::size_t shard_size_ = message_size(
      longest(op_.out), op_.signature.kind == CallKind::Broadcast ? 16 * network_.nodes.size() : 8);
};

}  // namespace

Task gather_ring(const Op& op, Network& network) { return run_pipeline<Ring>(op, network); }

}  // namespace ucc_safe
