// The two halves of a large collective. A piece of the data is cut into one share for each rank.
#pragma once

#include "engines/rounds.h"
#include "kernels/reduce.h"

namespace ucc_safe {

// How to reduce, once the opening round has told every rank's factor.
struct Reducer {
  kernels::Reduction reduction;
  const CallHeader* header = nullptr;

  // Folds what the given members hold (all of them, if none is given) into `bytes` of scalars.
  void reduce(kernels::Stage stage, std::span<const std::byte* const> sources, std::byte* out,
              std::size_t bytes, std::span<const int> members = {}) const;
};

class Shards {
 public:
  virtual ~Shards() = default;

  // The most bytes in a share.
  virtual std::size_t reduce_limit(const kernels::Reduction& reduction) const = 0;
  virtual std::size_t all_gather_limit() const = 0;

  // `out` becomes the reduction of every rank's `shares[own rank]`. It may be that share itself.
  virtual Task reduce(const std::vector<ConstBytes>& shards, std::byte* out,
                      const Reducer& reducer) = 0;
  // Each rank's `own` reaches its place in every rank's `shares`.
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
  Task reduce(const std::vector<ConstBytes>& shards, std::byte* out,
              const Reducer& reducer) override;
  Task all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) override;

 private:
  Rounds& rounds_;
};

}  // namespace ucc_safe
