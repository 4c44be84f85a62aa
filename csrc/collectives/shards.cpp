#include "collectives/shards.h"

namespace ucc_safe {

void Arithmetic::fold(kernels::Stage stage, std::span<const std::byte* const> sources,
                      std::byte* out, std::size_t bytes, std::span<const int> members) const {
  std::vector<double> factors;
  if (reduction.op == Operator::PremulSum && stage != kernels::Stage::Last) {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      factors.push_back(opening->all[members.empty() ? i : members[i]].factor);
    }
  }
  if (bytes > 0) {
    kernels::reduce(reduction, stage, sources, factors, out,
                    bytes / kernels::scalar_size(reduction.scalar));
  }
}

Task FlatShares::reduce(const std::vector<ConstBytes>& shares, std::byte* out,
                        const Arithmetic& arithmetic) {
  const ConstBytes own = shares[rounds_.rank()];
  rounds_.personal();
  rounds_.expect_from_all(own.size());
  for (int member = 0; member < rounds_.size(); ++member) {
    rounds_.send(member, shares[member]);
  }
  co_await rounds_.run();
  arithmetic.fold(kernels::Stage::Whole, rounds_.sources(own.data()), out, own.size());
}

Task FlatShares::spread(ConstBytes own, const std::vector<Bytes>& shares) {
  rounds_.shared(own);
  for (int member = 0; member < rounds_.size(); ++member) {
    rounds_.expect(member, shares[member]);
  }
  co_await rounds_.run();
  copy_bytes(shares[rounds_.rank()].data(), own);
}

}  // namespace ucc_safe
