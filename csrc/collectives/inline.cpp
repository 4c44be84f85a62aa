// Small calls over a network, whose data travels inside the check: recursive doubling among one
// rank per node.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_inline(const Op& op, Network& network) {
  const Bytes data = op.out[0];
  co_await network.check_with(data, true, network.reducer.widened(data.size()));
  if (op.gets_result(network.rank)) {
    network.reducer.finish(network.inline_result(), data);
  }
}

Task gather_inline(const Op& op, Network& network) {
  const ConstBytes own = op.gathered_input(network.rank);
  co_await network.check_with(own, false, total_size(op.out));
  const std::byte* next = network.inline_result();
  for (const std::vector<int>& node : network.nodes) {
    for (const int rank : node) {
      const Bytes part = op.gathered_part(rank);
      copy_bytes(part.data(), rank == network.rank ? own : ConstBytes(next, part.size()));
      next += part.size();
    }
  }
}

}  // namespace ucc_safe
