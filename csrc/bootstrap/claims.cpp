#include "bootstrap/claims.h"

#include "common/codec.h"

namespace ucc_safe {

Failure missing_ranks_failure(const StoreClient& store_client, const std::vector<int>& ranks,
                              const std::string& decode_error) {
  return store_client.failure(
      ranks, decode_error.empty() ? cat(name_ranks(ranks), " did not arrive within the timeout of ",
                                        store_client.timeout().count(), " s")
                                  : cat("the store holds no sound record of ", name_ranks(ranks),
                                        ": ", decode_error));
}

int Claims::read_new() {
  // The counter may be corrupt, so bound it.
  const std::int64_t max_tickets = std::int64_t{2} * largest_size_ + 8;
  const std::int64_t issued =
      std::min(store_client_.add(attempt_key(nonce_, "tickets"), 0), max_tickets);
  const std::size_t before = tickets_read_.size();
  for (std::int64_t ticket = 1; ticket <= issued; ++ticket) {
    if (!tickets_read_.contains(ticket)) {
      if (const auto bytes = store_client_.peek(attempt_key(nonce_, "claim/", ticket))) {
        add(ticket, *bytes);
      }
    }
  }
  return static_cast<int>(tickets_read_.size() - before);
}

void Claims::add(std::int64_t ticket, const std::string& bytes) {
  std::uint64_t id = 0;
  try {
    const StoreEnvelope envelope = decode_envelope(bytes);
    if (envelope.nonce != nonce_) {
      return;  // stale; the current value may still appear
    }
    if (envelope.round != 0 || envelope.rank < 0 || envelope.rank >= envelope.size) {
      throw Malformed("it belongs elsewhere");
    }
    id = claims_.emplace(envelope.rank, decode<Claim>(envelope.payload))->second.id;
    largest_size_ = std::max(largest_size_, envelope.size);
  } catch (const Malformed& error) {
    decode_error_ = error.what();
  }
  tickets_read_[ticket] = id;
}

std::optional<Failure> Claims::conflict() const {
  std::vector<RankValue> rank_values;
  std::map<int, std::vector<std::string>> claimants;
  for (const auto& [rank, claim] : claims_) {
    rank_values.push_back({claim.global_rank, claim.members});
    claimants[claim.global_rank].push_back(claim.process);
  }
  std::erase_if(claimants, [](const auto& entry) { return entry.second.size() == 1; });
  if (!claimants.empty()) {
    std::vector<int> ranks;
    std::vector<std::string> lines;
    for (const auto& [rank, processes] : claimants) {
      ranks.push_back(rank);
      lines.push_back(cat("rank ", rank, " is claimed ",
                          processes.size() == 2 ? "twice" : cat(processes.size(), " times"), " (",
                          join(processes, "; "), ")"));
    }
    return store_client_.failure(ranks, join(lines, ", and "));
  }
  return store_client_.mismatch("its size or members", rank_values);
}

std::vector<int> Claims::missing() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < store_client_.group_info().size(); ++rank) {
    if (!claims_.contains(rank)) {
      ranks.push_back(store_client_.group_info().ranks[rank]);
    }
  }
  return ranks;
}

RoundReply Claims::outcome() const {
  if (const auto failure = conflict()) {
    return {true, *failure, {}};
  }
  if (const auto ranks = missing(); !ranks.empty()) {
    return {true, missing_ranks_failure(store_client_, ranks, decode_error_), {}};
  }
  RoundReply reply;
  for (const auto& [rank, claim] : claims_) {
    reply.payloads.push_back(claim.payload);
  }
  return reply;
}

std::vector<std::vector<std::uint64_t>> Claims::ids_by_page() const {
  constexpr std::int64_t kPage = HandshakeDecision::kTicketsPerPage;
  const std::int64_t last = tickets_read_.empty() ? 0 : tickets_read_.rbegin()->first;
  std::vector<std::vector<std::uint64_t>> pages((last + 1) / kPage + 1);
  for (const auto& [ticket, id] : tickets_read_) {
    pages[ticket / kPage].push_back(id);
  }
  return pages;
}

}  // namespace ucc_safe
