#include "collectives/guard.h"

#include "collectives/algorithms.h"
#include "collectives/exact_check.h"

namespace ucc_safe {

Guard::Guard(const GroupInfo& group_info, const Topology& topology, bool checks)
    : group_info_(group_info), checks_(checks), workspace_(group_info, topology) {}

void Guard::begin_call(Call& call) {
  call_ = &call;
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
    co_await exact_check(op, *call_, group_info_, workspace_);
    if (moves_data) {
      header_.compare = false;
      rounds_.attach_header(header_);
      co_await select_algorithm(op, rounds_)(op, workspace_);
    }
  }
  co_await rounds_.engine().commit();
}

void Guard::prepare_header(const Op& op) {
  const CallOrigin& origin = call_->origin;
  Fingerprint& own = header_.own;
  own = {.signature = op.signature,
         .call = call_->number(),
         .layer = origin.layer,
         .stack = origin.is_located ? origin.stack : 0,
         .may_race = static_cast<std::uint8_t>(call_->race.has_value()),
         .shares_memory = static_cast<std::uint8_t>(!op.shared.empty()),
         .factor = op.factor};
  const int self = group_info_.rank;
  const bool pairwise = is_pairwise(op.signature.kind);
  for (int rank = 0; pairwise && rank < group_info_.size(); ++rank) {
    own.balance +=
        pair_digest(self, rank, op.in[rank].size()) - pair_digest(rank, self, op.out[rank].size());
    own.longest_part = std::max<std::uint64_t>(own.longest_part, op.in[rank].size());
  }
  const auto digest = [](int from, int to, const Shape& shape) {
    return shape.is_flat() ? 0 : pair_digest(from, to, shape.digest());
  };
  const bool has_shapes = !op.in_shapes.empty() || !op.out_shapes.empty();
  for (int rank = 0; has_shapes && rank < group_info_.size(); ++rank) {
    own.balance +=
        digest(self, rank, op.shape_sent(rank)) - digest(rank, self, op.shape_expected(rank));
  }
  header_.compare = checks_;
  header_.needed = checks_ || pairwise || op.reduction.op == Operator::PremulSum;
  workspace_.reducer.reduction = op.reduction;
  rounds_.attach_header(header_);
}

}  // namespace ucc_safe
