#include "collectives/guard.h"

#include "collectives/algorithms.h"

namespace ucc_safe {

Guard::Guard(const GroupInfo& group_info, const Topology& topology, bool checks)
    : group_info_(group_info), checks_(checks), workspace_(group_info, topology) {}

void Guard::begin_call(std::uint64_t number) {
  call_ = number;
  workspace_.was_hierarchical = false;
}

Task Guard::guarded(const Op& op, bool moves_data) {
  prepare_header(op);
  bool agreed = true;
  try {
    if (moves_data) {
      co_await select_algorithm(op, rounds_)(op, workspace_);
    } else if (checks_) {
      co_await workspace_.barrier();
    }
  } catch (const CallHeader::Disagreement&) {
    agreed = false;  // a handler cannot co_await
  }
  if (!agreed) {
    co_await explain_mismatch(op);
  }
  co_await rounds_.engine().commit();
}

void Guard::prepare_header(const Op& op) {
  header_.own = {op.signature, call_, 0, 0, op.factor};
  const bool pairwise = is_pairwise(op.signature.kind);
  for (int rank = 0; pairwise && rank < group_info_.size(); ++rank) {
    header_.own.balance += pair_digest(group_info_.rank, rank, op.in[rank].size()) -
                           pair_digest(rank, group_info_.rank, op.out[rank].size());
    header_.own.longest_part =
        std::max<std::uint64_t>(header_.own.longest_part, op.in[rank].size());
  }
  header_.compare = checks_;
  header_.needed = checks_ || pairwise || op.reduction.op == Operator::PremulSum;
  workspace_.reducer.reduction = op.reduction;
  rounds_.attach_header(header_);
}

Task Guard::explain_mismatch(const Op& op) {
  if (!same_call(header_.all)) {
    throw Error(different_calls(header_.all, group_info_.name, group_info_.ranks));
  }
  // The checksum over all sizes shows only that some pair of ranks disagrees. To find it, ranks
  // exchange their sizes, and then allgather the pairs that differ.
  const int self = group_info_.rank;
  std::vector<std::uint64_t> sent(group_info_.size());
  std::vector<std::uint64_t> incoming(group_info_.size());
  rounds_.per_peer();
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    sent[rank] = op.in[rank].size() / op.element_size;
    rounds_.send(rank, bytes_of(sent[rank]));
    rounds_.expect(rank, std::as_writable_bytes(std::span(&incoming[rank], 1)));
  }
  co_await rounds_.run();
  incoming[self] = sent[self];

  // Two pairs per rank are enough to tell a wrong receiver from a wrong sender.
  std::vector<BadPair> pairs(2 * group_info_.ranks.size());
  const auto found_by = [&](int rank) {
    return std::span(pairs).subspan(std::size_t{2} * rank, 2);
  };
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    if (const std::size_t expected = op.out[rank].size() / op.element_size;
        expected != incoming[rank]) {
      found_by(self)[found_by(self)[0].from < 0 ? 0 : 1] = {rank, self, incoming[rank], expected};
    }
  }
  rounds_.shared(std::as_bytes(found_by(self)));
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    rounds_.expect(rank, std::as_writable_bytes(found_by(rank)));
  }
  co_await rounds_.run();
  throw Error(different_sizes(header_.own, pairs, group_info_.name, group_info_.ranks));
}

}  // namespace ucc_safe
