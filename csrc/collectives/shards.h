// The two halves of a large collective. A piece of the data is cut into one share for each rank.
#pragma once

#include "engines/rounds.h"
#include "kernels/reduce.h"

namespace ucc_safe {

// How to reduce, once the opening round has told every rank's factor.
struct Arithmetic {
  kernels::Reduction reduction;
  const Opening* opening = nullptr;

  // Folds what the given members hold (all of them, if none is given) into `bytes` of scalars.
  void fold(kernels::Stage stage, std::span<const std::byte* const> sources, std::byte* out,
            std::size_t bytes, std::span<const int> members = {}) const;
};

class Shares {
 public:
  virtual ~Shares() = default;

  // The most bytes in a share.
  virtual std::size_t reduce_limit(const kernels::Reduction& reduction) const = 0;
  virtual std::size_t spread_limit() const = 0;

  // `out` becomes the reduction of every rank's `shares[own rank]`. It may be that share itself.
  virtual Task reduce(const std::vector<ConstBytes>& shares, std::byte* out,
                      const Arithmetic& arithmetic) = 0;
  // Each rank's `own` reaches its place in every rank's `shares`.
  virtual Task spread(ConstBytes own, const std::vector<Bytes>& shares) = 0;
};

// Every rank sends straight to every other.
class FlatShares final : public Shares {
 public:
  explicit FlatShares(Rounds& rounds) : rounds_(rounds) {}

  std::size_t reduce_limit(const kernels::Reduction&) const override {
    return rounds_.traits().cell;
  }
  std::size_t spread_limit() const override { return rounds_.traits().block; }
  Task reduce(const std::vector<ConstBytes>& shares, std::byte* out,
              const Arithmetic& arithmetic) override;
  Task spread(ConstBytes own, const std::vector<Bytes>& shares) override;

 private:
  Rounds& rounds_;
};

}  // namespace ucc_safe
