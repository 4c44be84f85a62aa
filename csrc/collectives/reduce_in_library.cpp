// A sum of floats by the network library's own algorithms, which the user may choose over the fixed
// order. They get a widened copy, a chunk at a time, with one block for each rank.
#include "collectives/algorithms.h"

namespace ucc_safe {
namespace {

// The library may report success over a link that never connected. So each block ends with a test
// value, which changes from chunk to chunk and must come back summed over all ranks.
template <typename Number>
Task sum_blocks(Network& network, Bytes blocks, Bytes own, bool gathers) {
  const auto value = static_cast<Number>(1 + ++network.library_sums % 128);
  for (std::size_t end = own.size(); end <= blocks.size(); end += own.size()) {
    copy_bytes(&blocks[end - sizeof value], bytes_of(value));
  }
  co_await network.engine.sum(blocks, own, std::is_same_v<Number, double>, gathers);
  const Number expected = value * static_cast<Number>(network.size);
  const ConstBytes sums = gathers ? blocks : own;
  for (std::size_t end = own.size(); end <= sums.size(); end += own.size()) {
    if (!std::ranges::equal(sums.first(end).last(sizeof value), bytes_of(expected))) {
      throw EngineError("it reported success, but delivered a wrong sum");
    }
  }
}

}  // namespace

Task reduce_in_library(const Op& op, Network& network) {
  co_await network.check();
  const Reducer& reducer = network.reducer;
  const std::size_t ranks = network.size;
  const bool scatters = op.signature.kind == CallKind::ReduceScatter;
  const auto sum =
      op.reduction.scalar == kernels::Scalar::Float64 ? sum_blocks<double> : sum_blocks<float>;
  const std::size_t per_rank = scatters ? longest(op.in) : shard_of(op.out[0], 0, ranks).size();
  const std::size_t step = reducer.fitting(Network::Slot::kBytes / ranks);
  for (std::size_t offset = 0; offset < per_rank; offset += step) {
    const std::size_t stride = reducer.widened(std::min(step, per_rank - offset)) + kCacheLine;
    const Bytes blocks(network.packed.reserve(stride * ranks), stride * ranks);
    const Bytes own(network.gathered.reserve(stride), stride);
    const auto shard = [&](std::size_t rank) {
      return window(shard_of(op.out[0], rank, ranks), offset, step);
    };
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const ConstBytes input = scatters ? window(op.in[rank], offset, step) : shard(rank);
      const Bytes block = blocks.subspan(rank * stride, stride);
      reducer.widen(input, block.data());
      std::ranges::fill(block.subspan(reducer.widened(input.size())), std::byte{0});
    }
    co_await sum(network, blocks, own, !scatters);
    if (scatters) {
      reducer.finish(own.data(), window(op.out[0], offset, step));
    }
    for (std::size_t rank = 0; !scatters && op.gets_result(network.rank) && rank < ranks; ++rank) {
      reducer.finish(&blocks[rank * stride], shard(rank));
    }
  }
}

}  // namespace ucc_safe
