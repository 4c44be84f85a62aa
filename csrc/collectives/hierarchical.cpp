#include "collectives/hierarchical.h"

namespace ucc_safe {
namespace {

// The size of the partial results for `bytes` of input. Half types are widened to float32.
std::size_t widened(std::size_t bytes, const kernels::Reduction& reduction) {
  return bytes / kernels::scalar_size(reduction.scalar) * kernels::partial_size(reduction);
}

template <typename Shard>
std::size_t longest_in(const std::vector<int>& wave, const std::vector<Shard>& shards) {
  std::size_t longest = 0;
  for (const int owner : wave) {
    longest = std::max(longest, owner < 0 ? 0 : shards[owner].size());
  }
  return longest;
}

}  // namespace

HierarchicalShards::HierarchicalShards(Rounds& inter_node, Engine* intra_node, const Nodes& nodes)
    : inter_node_(inter_node) {
  const int self = inter_node.rank();
  for (const std::vector<int>& node : nodes) {
    // The node's own shards first, and then all others in rank order.
    std::vector<int> owners = node;
    for (int member = 0; member < inter_node.size(); ++member) {
      if (!std::ranges::binary_search(node, member)) {
        owners.push_back(member);
      }
    }
    const std::size_t turn = std::ranges::find(owners, self) - owners.begin();
    own_proxies_.push_back(node[turn % node.size()]);
    if (turn < node.size()) {
      neighbours_ = node;
      place_ = static_cast<int>(turn);
      owners.resize(round_up(owners.size(), node.size()), kNobody);
      for (auto first = owners.begin(); first != owners.end(); first += std::ssize(node)) {
        waves_.emplace_back(first, first + std::ssize(node));
      }
    }
  }
  if (intra_node != nullptr) {
    intra_node_.emplace(*intra_node, place_, static_cast<int>(neighbours_.size()));
  }
}

std::size_t HierarchicalShards::reduce_limit(const kernels::Reduction& reduction) const {
  const std::size_t scalars =
      inter_node_.traits().max_peer_bytes / kernels::partial_size(reduction);
  return round_down(scalars * kernels::scalar_size(reduction.scalar), kCacheLine);
}

Task HierarchicalShards::reduce(const std::vector<ConstBytes>& shards, std::byte* out,
                                const Reducer& reducer) {
  const std::size_t stride = inter_node_.traits().max_peer_bytes;
  std::byte* const partials = partials_.reserve(stride * waves_.size());
  inter_node_.per_peer();
  for (std::size_t i = 0; i < waves_.size(); ++i) {
    std::byte* const partial = partials + i * stride;
    co_await reduce_on_node(waves_[i], shards, partial, reducer);
    if (const int owner = waves_[i][place_]; owner != kNobody) {
      inter_node_.send(owner, {partial, widened(shards[owner].size(), reducer.reduction)});
    }
  }
  const std::size_t own_size = shards[inter_node_.rank()].size();
  for (const int proxy : own_proxies_) {
    inter_node_.expect(proxy, widened(own_size, reducer.reduction));
  }
  co_await inter_node_.run();
  sources_.clear();
  for (const int proxy : own_proxies_) {
    sources_.push_back(proxy == inter_node_.rank() ? partials : inter_node_.received(proxy));
  }
  reducer.reduce(kernels::Stage::Last, sources_, out, own_size);
}

Task HierarchicalShards::reduce_on_node(const Wave& wave, const std::vector<ConstBytes>& shards,
                                        std::byte* partial, const Reducer& reducer) {
  const auto shard_of = [&](int place) {
    return wave[place] == kNobody ? ConstBytes() : shards[wave[place]];
  };
  if (!intra_node_) {
    const std::byte* const only = shard_of(0).data();
    reducer.reduce(kernels::Stage::First, {&only, 1}, partial, shard_of(0).size(), neighbours_);
    co_return;
  }
  const std::size_t cell = intra_node_->traits().max_peer_bytes;
  for (std::size_t offset = 0; offset < longest_in(wave, shards); offset += cell) {
    const ConstBytes own = window(shard_of(place_), offset, cell);
    intra_node_->per_peer();
    intra_node_->expect_from_all(own.size());
    for (int place = 0; place < intra_node_->size(); ++place) {
      intra_node_->send(place, window(shard_of(place), offset, cell));
    }
    co_await intra_node_->run();
    reducer.reduce(kernels::Stage::First, intra_node_->sources(own.data()),
                   partial + widened(offset, reducer.reduction), own.size(), neighbours_);
  }
}

Task HierarchicalShards::all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) {
  inter_node_.per_peer();
  for (const int proxy : own_proxies_) {
    inter_node_.send(proxy, own);
  }
  for (const Wave& wave : waves_) {
    if (const int owner = wave[place_]; owner != kNobody) {
      inter_node_.expect(owner, shards[owner]);
    }
  }
  co_await inter_node_.run();
  copy_bytes(shards[inter_node_.rank()].data(), own);
  for (const Wave& wave : waves_) {
    co_await all_gather_on_node(wave, shards);
  }
}

Task HierarchicalShards::all_gather_on_node(const Wave& wave, const std::vector<Bytes>& shards) {
  if (!intra_node_) {
    co_return;
  }
  const std::size_t block = intra_node_->traits().max_shared_bytes;
  for (std::size_t offset = 0; offset < longest_in(wave, shards); offset += block) {
    const auto part_of = [&](int place) {
      return wave[place] == kNobody ? Bytes() : window(shards[wave[place]], offset, block);
    };
    intra_node_->shared(part_of(place_));
    for (int place = 0; place < intra_node_->size(); ++place) {
      intra_node_->expect(place, part_of(place));
    }
    co_await intra_node_->run();
  }
}

}  // namespace ucc_safe
