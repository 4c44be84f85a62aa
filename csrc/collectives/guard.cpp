#include "collectives/guard.h"

namespace ucc_safe {
namespace {

// Below this, another round costs more than the bytes that it saves.
constexpr std::size_t kWorthSharing = 32 * kKiB;

template <typename Part>
std::size_t longest(const std::vector<Part>& parts) {
  return std::ranges::max(parts, {}, &Part::size).size();
}

}  // namespace

Collectives::Collectives(const GroupInfo& group_info, const Topology& topology, bool checks)
    : group_info_(group_info),
      checks_(checks),
      rounds_(*topology.inter_node.engine, group_info.rank, group_info.size()),
      flat_(rounds_),
      inputs_(group_info.size()),
      outputs_(group_info.size()) {
  header_.all.resize(group_info.size());
  reducer_.header = &header_;
  if (!topology.nodes.empty()) {
    hierarchical_.emplace(rounds_, topology.intra_node.engine.get(), topology.nodes);
  }
}

void Collectives::begin_call(std::uint64_t number) {
  call_ = number;
  was_hierarchical_ = false;
}

Task Collectives::run(const Op& op) { return checked(op, true); }

Task Collectives::compare(const Op& op) { return checked(op, false); }

Task Collectives::checked(const Op& op, bool move_data) {
  prepare_header(op);
  bool agreed = true;
  try {
    if (move_data) {
      co_await dispatch(op);
    } else if (checks_) {
      co_await barrier();
    }
  } catch (const CallHeader::Disagreement&) {
    agreed = false;
  }
  if (!agreed) {
    co_await explain_mismatch(op);
  }
  co_await rounds_.engine().confirm();
}

void Collectives::prepare_header(const Op& op) {
  header_.own = {op.signature, call_, 0, 0, op.factor};
  const bool pairwise = is_pairwise(op.signature.kind);
  for (int member = 0; pairwise && member < group_info_.size(); ++member) {
    header_.own.balance += pair_digest(group_info_.rank, member, op.in[member].size()) -
                           pair_digest(member, group_info_.rank, op.out[member].size());
    header_.own.longest_part =
        std::max<std::uint64_t>(header_.own.longest_part, op.in[member].size());
  }
  header_.compare = checks_;
  header_.needed = checks_ || pairwise || op.reduction.op == Operator::PremulSum;
  reducer_.reduction = op.reduction;
  rounds_.attach_header(header_);
}

Task Collectives::explain_mismatch(const Op& op) {
  if (!same_call(header_.all)) {
    throw Error(different_calls(header_.all, group_info_.name, group_info_.ranks));
  }
  // Only the sum is known to be wrong. Tell each receiver what comes, then share what they find.
  const int self = group_info_.rank;
  std::vector<std::uint64_t> sent(group_info_.size());
  std::vector<std::uint64_t> coming(group_info_.size());
  rounds_.personal();
  for (int member = 0; member < group_info_.size(); ++member) {
    sent[member] = op.in[member].size() / op.element_size;
    rounds_.send(member, bytes_of(sent[member]));
    rounds_.expect(member, std::as_writable_bytes(std::span(&coming[member], 1)));
  }
  co_await rounds_.run();
  coming[self] = sent[self];

  // The first and the last: enough to tell one odd receiver from one odd sender.
  std::vector<BadPair> pairs(2 * group_info_.ranks.size());
  const auto found_by = [&](int member) {
    return std::span(pairs).subspan(std::size_t{2} * member, 2);
  };
  for (int member = 0; member < group_info_.size(); ++member) {
    if (const std::size_t expected = op.out[member].size() / op.element_size;
        expected != coming[member]) {
      found_by(self)[found_by(self)[0].from < 0 ? 0 : 1] = {member, self, coming[member], expected};
    }
  }
  rounds_.shared(std::as_bytes(found_by(self)));
  for (int member = 0; member < group_info_.size(); ++member) {
    rounds_.expect(member, std::as_writable_bytes(found_by(member)));
  }
  co_await rounds_.run();
  throw Error(different_sizes(header_.own, pairs, group_info_.name, group_info_.ranks));
}

Task Collectives::dispatch(const Op& op) {
  const Engine::Traits& traits = rounds_.traits();
  switch (op.signature.kind) {
    case CallKind::AllReduce:
    case CallKind::Reduce:
      return op.out[0].size() <= traits.one_shot ? reduce_at_once(op) : reduce_in_chunks(op);
    case CallKind::ReduceScatter: return reduce_scatter(op);
    case CallKind::AllGather:
    case CallKind::SparseAllReduce: return all_gather(op);
    case CallKind::Broadcast:
      return traits.direct || group_info_.size() == 2 || op.out[0].size() < kWorthSharing
                 ? broadcast_directly(op)
                 : broadcast_in_shards(op);
    case CallKind::AllToAll:
    case CallKind::Gather:
    case CallKind::Scatter: return all_to_all(op);
    default: return barrier();
  }
}

Task Collectives::barrier() {
  rounds_.shared({});
  return rounds_.run();
}

Task Collectives::choose_shards(std::size_t bytes) {
  shards_ = &flat_;
  if (hierarchical_ && bytes >= kWorthSharing) {
    shards_ = &*hierarchical_;
    was_hierarchical_ = true;
    co_await barrier();
  }
}

void Collectives::cut(Bytes chunk) {
  const std::size_t shard = round_up(chunk.size(), kCacheLine * outputs_.size()) / outputs_.size();
  for (std::size_t member = 0; member < outputs_.size(); ++member) {
    inputs_[member] = outputs_[member] = window(chunk, member * shard, shard);
  }
}

Task Collectives::reduce_at_once(const Op& op) {
  const Bytes data = op.out[0];
  rounds_.shared(data);
  rounds_.expect_from_all(data.size());
  co_await rounds_.run();
  if (op.signature.kind == CallKind::AllReduce || op.root == group_info_.rank) {
    reducer_.reduce(kernels::Stage::Whole, rounds_.sources(data.data()), data.data(), data.size());
  }
}

Task Collectives::reduce_in_chunks(const Op& op) {
  const Bytes data = op.out[0];
  const int self = group_info_.rank;
  const bool for_all = op.signature.kind == CallKind::AllReduce;
  co_await choose_shards(data.size());
  const std::size_t shard_limit =
      std::min(shards_->reduce_limit(op.reduction), shards_->all_gather_limit());
  const std::size_t chunk = shard_limit * group_info_.size();
  for (std::size_t offset = 0; offset < data.size(); offset += chunk) {
    cut(window(data, offset, chunk));
    // A rank that gets no result must not reduce into its input.
    const Bytes reduced = for_all || op.root == self
                              ? outputs_[self]
                              : Bytes(scratch_.reserve(shard_limit), outputs_[self].size());
    co_await shards_->reduce(inputs_, reduced.data(), reducer_);
    if (for_all) {
      co_await shards_->all_gather_shards(reduced, outputs_);
      continue;
    }
    rounds_.personal();
    rounds_.send(op.root, reduced);
    for (int member = 0; op.root == self && member < group_info_.size(); ++member) {
      rounds_.expect(member, outputs_[member]);
    }
    co_await rounds_.run();
  }
}

// The loops below run at least once, so that even an empty call is compared.

Task Collectives::reduce_scatter(const Op& op) {
  const std::size_t most = longest(op.in);
  co_await choose_shards(most * group_info_.size());
  const std::size_t step = shards_->reduce_limit(op.reduction);
  for (std::size_t offset = 0; offset == 0 || offset < most; offset += step) {
    for (int member = 0; member < group_info_.size(); ++member) {
      inputs_[member] = window(op.in[member], offset, step);
    }
    co_await shards_->reduce(inputs_, window(op.out[0], offset, step).data(), reducer_);
  }
}

Task Collectives::all_gather(const Op& op) {
  const std::size_t most = longest(op.out);
  co_await choose_shards(most * group_info_.size());
  const std::size_t step = shards_->all_gather_limit();
  for (std::size_t offset = 0; offset == 0 || offset < most; offset += step) {
    for (int member = 0; member < group_info_.size(); ++member) {
      outputs_[member] = window(op.out[member], offset, step);
    }
    co_await shards_->all_gather_shards(window(op.in[0], offset, step), outputs_);
  }
}

Task Collectives::broadcast_directly(const Op& op) {
  const Bytes data = op.out[0];
  const std::size_t step = rounds_.traits().max_shared_bytes;
  for (std::size_t offset = 0; offset == 0 || offset < data.size(); offset += step) {
    const Bytes chunk = window(data, offset, step);
    rounds_.shared(op.root == group_info_.rank ? chunk : Bytes());
    rounds_.expect(op.root, chunk);
    co_await rounds_.run();
  }
}

// The root sends each byte once, to the owner of its share, who passes it on.
Task Collectives::broadcast_in_shards(const Op& op) {
  const Bytes data = op.out[0];
  const int self = group_info_.rank;
  co_await choose_shards(data.size());
  const std::size_t chunk = rounds_.traits().max_peer_bytes * group_info_.size();
  for (std::size_t offset = 0; offset < data.size(); offset += chunk) {
    cut(window(data, offset, chunk));
    rounds_.personal();
    rounds_.expect(op.root, outputs_[self]);
    for (int member = 0; op.root == self && member < group_info_.size(); ++member) {
      rounds_.send(member, inputs_[member]);
    }
    co_await rounds_.run();
    // The root's tensor is an input, so what comes back to it lands elsewhere.
    if (op.root == self) {
      std::byte* const sink = scratch_.reserve(chunk);
      for (int member = 0; member < group_info_.size(); ++member) {
        outputs_[member] = {sink + (inputs_[member].data() - inputs_[0].data()),
                            inputs_[member].size()};
      }
    }
    co_await shards_->all_gather_shards(inputs_[self], outputs_);
  }
}

Task Collectives::all_to_all(const Op& op) {
  const int self = group_info_.rank;
  const std::size_t step = rounds_.traits().max_peer_bytes;
  std::size_t most = 0;
  for (std::size_t offset = 0; offset == 0 || offset < most; offset += step) {
    rounds_.personal();
    for (int member = 0; member < group_info_.size(); ++member) {
      rounds_.send(member, window(op.in[member], offset, step));
      rounds_.expect(member, window(op.out[member], offset, step));
    }
    co_await rounds_.run();
    const Bytes kept = window(op.out[self], offset, step);
    copy_bytes(kept.data(), window(op.in[self], offset, kept.size()));
    most = std::ranges::max(header_.all, {}, &Fingerprint::longest_part).longest_part;
  }
}

}  // namespace ucc_safe
