// A reduce-scatter of small parts over a network, as an allreduce of a packed copy. That sends
// twice the bytes, but in O(log n) messages.
#include "collectives/algorithms.h"

namespace ucc_safe {

Task reduce_scatter_packed(const Op& op, Network& network) {
  const std::size_t step = round_up(4 * Network::Slot::kBytes / network.size + 1, kCacheLine);
  std::byte* const packed =
      network.packed.reserve(std::min(step * network.size, total_size(op.in)));
  Op all_reduce;
  all_reduce.signature.kind = CallKind::AllReduce;
  all_reduce.reduction = op.reduction;
  const std::size_t longest_size = longest(op.in);
  for (std::size_t offset = 0; offset == 0 || offset < longest_size; offset += step) {
    std::byte* next = packed;
    ConstBytes own;
    for (int rank = 0; rank < network.size; ++rank) {
      const ConstBytes part = window(op.in[rank], offset, step);
      own = rank == network.rank ? ConstBytes(next, part.size()) : own;
      copy_bytes(std::exchange(next, next + part.size()), part);
    }
    all_reduce.out.assign(1, Bytes(packed, next));
    co_await select_algorithm(all_reduce, network)(all_reduce, network);
    copy_bytes(window(op.out[0], offset, step).data(), own);
  }
}

}  // namespace ucc_safe
