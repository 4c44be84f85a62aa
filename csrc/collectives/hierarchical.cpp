#include "collectives/hierarchical.h"

namespace ucc_safe {
namespace {

// How many bytes of partial results stand for `bytes` of scalars.
std::size_t widened(std::size_t bytes, const kernels::Reduction& reduction) {
  return bytes / kernels::scalar_size(reduction.scalar) * kernels::partial_size(reduction);
}

template <typename Share>
std::size_t longest_in(const std::vector<int>& wave, const std::vector<Share>& shares) {
  std::size_t longest = 0;
  for (const int owner : wave) {
    longest = std::max(longest, owner < 0 ? 0 : shares[owner].size());
  }
  return longest;
}

}  // namespace

TwoLevelShares::TwoLevelShares(Rounds& wide, Engine* near, const Islands& islands) : wide_(wide) {
  const int self = wide.rank();
  for (const std::vector<int>& island : islands) {
    // The island's own shares, and then all others in the order of ranks.
    std::vector<int> owners = island;
    for (int member = 0; member < wide.size(); ++member) {
      if (!std::ranges::binary_search(island, member)) {
        owners.push_back(member);
      }
    }
    const std::size_t turn = std::ranges::find(owners, self) - owners.begin();
    own_proxies_.push_back(island[turn % island.size()]);
    if (turn < island.size()) {
      neighbours_ = island;
      place_ = static_cast<int>(turn);
      owners.resize(round_up(owners.size(), island.size()), kNobody);
      for (auto first = owners.begin(); first != owners.end(); first += std::ssize(island)) {
        waves_.emplace_back(first, first + std::ssize(island));
      }
    }
  }
  if (near != nullptr) {
    near_.emplace(*near, place_, static_cast<int>(neighbours_.size()));
  }
}

std::size_t TwoLevelShares::reduce_limit(const kernels::Reduction& reduction) const {
  const std::size_t scalars = wide_.traits().cell / kernels::partial_size(reduction);
  return round_down(scalars * kernels::scalar_size(reduction.scalar), kCacheLine);
}

Task TwoLevelShares::reduce(const std::vector<ConstBytes>& shares, std::byte* out,
                            const Arithmetic& arithmetic) {
  const std::size_t stride = wide_.traits().cell;
  std::byte* const partials = partials_.reserve(stride * waves_.size());
  wide_.personal();
  for (std::size_t i = 0; i < waves_.size(); ++i) {
    std::byte* const partial = partials + i * stride;
    co_await reduce_on_island(waves_[i], shares, partial, arithmetic);
    if (const int owner = waves_[i][place_]; owner != kNobody) {
      wide_.send(owner, {partial, widened(shares[owner].size(), arithmetic.reduction)});
    }
  }
  const std::size_t own_size = shares[wide_.rank()].size();
  for (const int proxy : own_proxies_) {
    wide_.expect(proxy, widened(own_size, arithmetic.reduction));
  }
  co_await wide_.run();
  sources_.clear();
  for (const int proxy : own_proxies_) {
    sources_.push_back(proxy == wide_.rank() ? partials : wide_.received(proxy));
  }
  arithmetic.fold(kernels::Stage::Last, sources_, out, own_size);
}

Task TwoLevelShares::reduce_on_island(const Wave& wave, const std::vector<ConstBytes>& shares,
                                      std::byte* partial, const Arithmetic& arithmetic) {
  const auto share_of = [&](int place) {
    return wave[place] == kNobody ? ConstBytes() : shares[wave[place]];
  };
  if (!near_) {
    const std::byte* const only = share_of(0).data();
    arithmetic.fold(kernels::Stage::First, {&only, 1}, partial, share_of(0).size(), neighbours_);
    co_return;
  }
  const std::size_t cell = near_->traits().cell;
  for (std::size_t offset = 0; offset < longest_in(wave, shares); offset += cell) {
    const ConstBytes own = window(share_of(place_), offset, cell);
    near_->personal();
    near_->expect_from_all(own.size());
    for (int place = 0; place < near_->size(); ++place) {
      near_->send(place, window(share_of(place), offset, cell));
    }
    co_await near_->run();
    arithmetic.fold(kernels::Stage::First, near_->sources(own.data()),
                    partial + widened(offset, arithmetic.reduction), own.size(), neighbours_);
  }
}

Task TwoLevelShares::spread(ConstBytes own, const std::vector<Bytes>& shares) {
  wide_.personal();
  for (const int proxy : own_proxies_) {
    wide_.send(proxy, own);
  }
  for (const Wave& wave : waves_) {
    if (const int owner = wave[place_]; owner != kNobody) {
      wide_.expect(owner, shares[owner]);
    }
  }
  co_await wide_.run();
  copy_bytes(shares[wide_.rank()].data(), own);
  for (const Wave& wave : waves_) {
    co_await spread_on_island(wave, shares);
  }
}

Task TwoLevelShares::spread_on_island(const Wave& wave, const std::vector<Bytes>& shares) {
  if (!near_) {
    co_return;
  }
  const std::size_t block = near_->traits().block;
  for (std::size_t offset = 0; offset < longest_in(wave, shares); offset += block) {
    const auto part_of = [&](int place) {
      return wave[place] == kNobody ? Bytes() : window(shares[wave[place]], offset, block);
    };
    near_->shared(part_of(place_));
    for (int place = 0; place < near_->size(); ++place) {
      near_->expect(place, part_of(place));
    }
    co_await near_->run();
  }
}

}  // namespace ucc_safe
