// A large reduce-scatter, allreduce or reduce over a network. Each shard goes straight to its
// owner, because a ring could not keep the order of sums, and would send half types as float32. The
// results then travel around the ring, or to the root.
#include "collectives/algorithms.h"
#include "collectives/pipeline.h"
#include "collectives/shards.h"

namespace ucc_safe {
namespace {

class Direct final : public Pipeline {
 public:
  using Pipeline::Pipeline;

 private:
  std::size_t chunks() const override { return count_chunks(per_rank_, shard_size_); }

  Task before(Slot& slot) override {
    const std::size_t ranks = network_.size;
    const std::size_t offset = slot.chunk * shard_size_;
    slot.inputs.resize(ranks);
    slot.outputs.resize(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      if (scatters_) {
        slot.inputs[rank] = window(op_.in[rank], offset, shard_size_);
      } else {
        const Bytes chunk = window(op_.out[0], offset * ranks, shard_size_ * ranks);
        slot.inputs[rank] = slot.outputs[rank] = shard_of(chunk, rank, ranks);
      }
    }
    Bytes& own = slot.outputs[network_.rank];
    if (scatters_) {
      own = window(op_.out[0], offset, shard_size_);
    } else if (!op_.gets_result(network_.rank)) {
      own = {slot.results.reserve(own.size()), own.size()};
    }
    return reduce_on_proxies(network_, slot);
  }

  Task across(Slot& slot) override {
    co_await reduce_on_owners(network_, slot, slot.outputs[network_.rank]);
    if (gathers_) {
      co_await pass_around_ring(network_, slot);
    } else if (!scatters_) {
      co_await send_to_root(slot);
    }
  }

  Task after(Slot& slot) override {
    if (gathers_) {
      co_await share_from_proxies(network_, slot);
    }
  }

  Task send_to_root(Slot& slot) {
    Step step{slot.tag};
    for (int rank = 0; rank < network_.size; ++rank) {
      if (rank != op_.root && network_.rank == op_.root) {
        step.receive(rank, slot.outputs[rank]);
      } else if (rank != op_.root && network_.rank == rank) {
        step.send(op_.root, slot.outputs[rank]);
      }
    }
    co_await network_.transfer(step);
  }

  const bool scatters_ = op_.signature.kind == CallKind::ReduceScatter;
  const bool gathers_ = op_.signature.kind == CallKind::AllReduce;
  const std::size_t per_rank_ =
      scatters_ ? longest(op_.in) : shard_of(op_.out[0], 0, network_.size).size();
  const std::size_t shard_size_ = std::min(message_size(per_rank_, 8), max_direct_shard(network_));
};

}  // namespace

Task reduce_direct(const Op& op, Network& network) { return run_pipeline<Direct>(op, network); }

}  // namespace ucc_safe
