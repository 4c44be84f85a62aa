// The two phases of a large collective, reduce-scatter and allgather, on a chunk that is split into
// one shard per rank.
#pragma once

#include "common/scratch.h"
#include "engines/rounds.h"
#include "engines/topology.h"
#include "kernels/reduce.h"

namespace ucc_safe {

// The size of the partial results for `bytes` of input. Half types are widened to float32.
inline std::size_t widened(std::size_t bytes, const kernels::Reduction& reduction) {
  return bytes / kernels::scalar_size(reduction.scalar) * kernels::partial_size(reduction);
}

// Applies a call's reduction. It reads each rank's PREMUL_SUM factor from the call's header.
struct Reducer {
  kernels::Reduction reduction;
  const CallHeader* header = nullptr;
  const Nodes* nodes = nullptr;
  Scratch partials;

  // Reduces a source from each rank, in the order in which HierarchicalShards would.
  void reduce_all(std::span<const std::byte* const> sources, std::byte* out, std::size_t bytes);

  // Reduces `sources`, which come from `ranks` (all ranks, if that is empty), into `out`. `bytes`
  // is measured in the tensor's dtype.
  void reduce(kernels::Stage stage, std::span<const std::byte* const> sources, std::byte* out,
              std::size_t bytes, std::span<const int> ranks = {}) const;
};

class Shards {
 public:
  virtual ~Shards() = default;

  // The largest shard, in bytes, that each phase accepts.
  virtual std::size_t reduce_limit(const kernels::Reduction& reduction) const = 0;
  virtual std::size_t all_gather_limit() const = 0;

  // Reduces `shards[this rank]` of all ranks into `out`, which may be that shard itself.
  virtual Task reduce(const std::vector<ConstBytes>& shards, std::byte* out, Reducer& reducer) = 0;
  // Copies each rank's `own` into `shards[that rank]` on all ranks.
  virtual Task all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) = 0;
};

// Every rank sends straight to every other.
class FlatShards final : public Shards {
 public:
  explicit FlatShards(Rounds& rounds) : rounds_(rounds) {}

  std::size_t reduce_limit(const kernels::Reduction&) const override {
    return rounds_.traits().max_peer_bytes;
  }
  std::size_t all_gather_limit() const override { return rounds_.traits().max_shared_bytes; }
  Task reduce(const std::vector<ConstBytes>& shards, std::byte* out, Reducer& reducer) override;
  Task all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) override;

 private:
  Rounds& rounds_;
};

}  // namespace ucc_safe
