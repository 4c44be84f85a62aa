#include "collectives/hierarchical.h"

namespace ucc_safe {
namespace {

template <typename Shard>
std::size_t longest_in(const std::vector<int>& batch, const std::vector<Shard>& shards) {
  std::size_t longest = 0;
  for (const int owner : batch) {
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
    for (int rank = 0; rank < inter_node.size(); ++rank) {
      if (!std::ranges::binary_search(node, rank)) {
        owners.push_back(rank);
      }
    }
    const std::size_t index = std::ranges::find(owners, self) - owners.begin();
    own_proxies_.push_back(node[index % node.size()]);
    if (index < node.size()) {
      node_ranks_ = node;
      local_rank_ = static_cast<int>(index);
      owners.resize(round_up(owners.size(), node.size()), kNobody);
      for (auto first = owners.begin(); first != owners.end(); first += std::ssize(node)) {
        batches_.emplace_back(first, first + std::ssize(node));
      }
    }
  }
  if (intra_node != nullptr) {
    intra_node_.emplace(*intra_node, local_rank_, static_cast<int>(node_ranks_.size()));
  }
}

std::size_t HierarchicalShards::reduce_limit(const kernels::Reduction& reduction) const {
  const std::size_t scalars =
      inter_node_.traits().max_peer_bytes / kernels::partial_size(reduction);
  return round_down(scalars * kernels::scalar_size(reduction.scalar), kCacheLine);
}

Task HierarchicalShards::reduce(const std::vector<ConstBytes>& shards, std::byte* out,
                                Reducer& reducer) {
  const std::size_t stride = inter_node_.traits().max_peer_bytes;
  std::byte* const partials = partials_.reserve(stride * batches_.size());
  inter_node_.per_peer();
  for (std::size_t i = 0; i < batches_.size(); ++i) {
    std::byte* const partial = partials + i * stride;
    co_await reduce_on_node(batches_[i], shards, partial, reducer);
    if (const int owner = batches_[i][local_rank_]; owner != kNobody) {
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

Task HierarchicalShards::reduce_on_node(const Batch& batch, const std::vector<ConstBytes>& shards,
                                        std::byte* partial, const Reducer& reducer) {
  const auto shard_of = [&](int local_rank) {
    return batch[local_rank] == kNobody ? ConstBytes() : shards[batch[local_rank]];
  };
  if (!intra_node_) {
    const std::byte* const only = shard_of(0).data();
    reducer.reduce(kernels::Stage::First, {&only, 1}, partial, shard_of(0).size(), node_ranks_);
    co_return;
  }
  const std::size_t chunk_size = intra_node_->traits().max_peer_bytes;
  for (std::size_t offset = 0; offset < longest_in(batch, shards); offset += chunk_size) {
    const ConstBytes own = window(shard_of(local_rank_), offset, chunk_size);
    intra_node_->per_peer();
    intra_node_->expect_from_all(own.size());
    for (int local_rank = 0; local_rank < intra_node_->size(); ++local_rank) {
      intra_node_->send(local_rank, window(shard_of(local_rank), offset, chunk_size));
    }
    co_await intra_node_->run();
    reducer.reduce(kernels::Stage::First, intra_node_->sources(own.data()),
                   partial + widened(offset, reducer.reduction), own.size(), node_ranks_);
  }
}

Task HierarchicalShards::all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) {
  inter_node_.per_peer();
  for (const int proxy : own_proxies_) {
    inter_node_.send(proxy, own);
  }
  for (const Batch& batch : batches_) {
    if (const int owner = batch[local_rank_]; owner != kNobody) {
      inter_node_.expect(owner, shards[owner]);
    }
  }
  co_await inter_node_.run();
  copy_bytes(shards[inter_node_.rank()].data(), own);
  for (const Batch& batch : batches_) {
    co_await all_gather_on_node(batch, shards);
  }
}

Task HierarchicalShards::all_gather_on_node(const Batch& batch, const std::vector<Bytes>& shards) {
  if (!intra_node_) {
    co_return;
  }
  const std::size_t chunk_size = intra_node_->traits().max_shared_bytes;
  for (std::size_t offset = 0; offset < longest_in(batch, shards); offset += chunk_size) {
    const auto part_of = [&](int local_rank) {
      return batch[local_rank] == kNobody ? Bytes()
                                          : window(shards[batch[local_rank]], offset, chunk_size);
    };
    intra_node_->shared(part_of(local_rank_));
    for (int local_rank = 0; local_rank < intra_node_->size(); ++local_rank) {
      intra_node_->expect(local_rank, part_of(local_rank));
    }
    co_await intra_node_->run();
  }
}

}  // namespace ucc_safe
