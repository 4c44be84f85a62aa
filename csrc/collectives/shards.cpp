#include "collectives/shards.h"

namespace ucc_safe {

void Reducer::reduce(kernels::Stage stage, std::span<const std::byte* const> sources,
                     std::byte* out, std::size_t bytes, std::span<const int> ranks) const {
  std::vector<double> factors;
  if (reduction.op == Operator::PremulSum && stage != kernels::Stage::Last) {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      factors.push_back(header->all[ranks.empty() ? i : ranks[i]].factor);
    }
  }
  if (bytes > 0) {
    kernels::reduce(reduction, stage, sources, factors, out,
                    bytes / kernels::scalar_size(reduction.scalar));
  }
}

void Reducer::reduce_all(std::span<const std::byte* const> sources, std::byte* out,
                         std::size_t bytes) {
  if (nodes->empty()) {
    return reduce(kernels::Stage::Whole, sources, out, bytes);
  }
  const std::size_t stride = widened(bytes, reduction);
  std::byte* partial = partials.reserve(stride * nodes->size());
  std::vector<const std::byte*> of_nodes;
  std::vector<const std::byte*> of_node;
  for (const std::vector<int>& node : *nodes) {
    of_node.resize(node.size());
    std::ranges::transform(node, of_node.begin(), [&](int rank) { return sources[rank]; });
    reduce(kernels::Stage::First, of_node, partial, bytes, node);
    of_nodes.push_back(std::exchange(partial, partial + stride));
  }
  reduce(kernels::Stage::Last, of_nodes, out, bytes);
}

Task FlatShards::reduce(const std::vector<ConstBytes>& shards, std::byte* out, Reducer& reducer) {
  const ConstBytes own = shards[rounds_.rank()];
  rounds_.per_peer();
  rounds_.expect_from_all(own.size());
  for (int rank = 0; rank < rounds_.size(); ++rank) {
    rounds_.send(rank, shards[rank]);
  }
  co_await rounds_.run();
  reducer.reduce_all(rounds_.sources(own.data()), out, own.size());
}

Task FlatShards::all_gather_shards(ConstBytes own, const std::vector<Bytes>& shards) {
  rounds_.shared(own);
  for (int rank = 0; rank < rounds_.size(); ++rank) {
    rounds_.expect(rank, shards[rank]);
  }
  co_await rounds_.run();
  copy_bytes(shards[rounds_.rank()].data(), own);
}

}  // namespace ucc_safe
