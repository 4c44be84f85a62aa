// A small allreduce or reduce among ranks that share hosts but no memory. A Tree of the ranks would
// change the order of sums, so every rank gathers all inputs and reduces them itself.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_gathered(const Op& op, Network& network) {
  const Bytes data = op.out[0];
  const std::size_t stride = network.reducer.widened(data.size());
  std::byte* const partials = network.gathered.reserve(stride * network.size);
  Op gather;
  gather.signature.kind = CallKind::AllGather;
  std::vector<const std::byte*> sources(network.size);
  for (int rank = 0; rank < network.size; ++rank) {
    sources[rank] = gather.out.emplace_back(partials + rank * stride, stride).data();
  }
  gather.in.emplace_back(gather.out[network.rank]);
  network.reducer.widen(data, gather.out[network.rank].data());
  co_await select_algorithm(gather, network)(gather, network);
  if (op.gets_result(network.rank)) {
    network.reducer.reduce_in_order(false, sources, data.data(), data.size());
  }
}

}  // namespace ucc_safe
