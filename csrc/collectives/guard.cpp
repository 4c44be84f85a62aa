#include "collectives/guard.h"

#include "collectives/algorithms.h"
#include "collectives/exact_check.h"

namespace ucc_safe {

Guard::Guard(const GroupInfo& group_info, const Topology& topology, bool checks)
    : group_info_(group_info),
      checks_(checks),
      is_hierarchical_(!topology.nodes.empty()),
      node_(dynamic_cast<NodeEngine*>(topology.inter_node.engine.get()) != nullptr
                ? std::make_unique<Workspace>(group_info, topology)
                : nullptr),
      network_(node_ ? nullptr : std::make_unique<NetworkWorkspace>(group_info, topology)) {}

Task Guard::guarded(const Op& op, bool moves_data) {
  prepare_header(op, checks_);
  bool agreed = true;
  try {
    if (moves_data || checks_) {
      co_await start(op, moves_data);
    }
  } catch (const CallHeader::Disagreement&) {
    agreed = false;  // a handler cannot co_await
  }
  if (!agreed) {
    co_await exact_check(op, header_.own, *call_, group_info_, *this);
    if (moves_data) {
      co_await run_unchecked(op);
    }
  } else if (network_) {
    co_await network_->commit();
  }
}

Task Guard::run_unchecked(const Op& op) {
  prepare_header(op, false);
  co_await start(op, true);
  if (network_) {
    co_await network_->commit();
  }
}

Task Guard::start(const Op& op, bool moves_data) {
  if (node_) {
    node_->rounds.attach_header(header_);
    return moves_data ? select_algorithm(op, *node_)(op, *node_) : barrier(op, *node_);
  }
  network_->begin_op();
  return moves_data ? select_algorithm(op, *network_)(op, *network_) : barrier(op, *network_);
}

void Guard::prepare_header(const Op& op, bool compares) {
  const CallOrigin& origin = call_->origin;
  Fingerprint& own = header_.own;
  own = {.signature = op.signature,
         .call = call_->number(),
         .layer = origin.layer,
         .stack = origin.is_located ? origin.stack : 0,
         .may_race = static_cast<std::uint8_t>(call_->may_race),
         .shares_memory = static_cast<std::uint8_t>(!op.shared.empty()),
         .callback = origin.callback,
         .factor = op.factor};
  own.signature.is_internal = origin.is_internal() ? 1 : 0;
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
  header_.compare = compares;
  reducer_.reduction = op.reduction;
}

}  // namespace ucc_safe
