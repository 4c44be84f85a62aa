// The handshake's records in the store, and the check that they form a valid group.
#pragma once

#include <map>
#include <set>

#include "bootstrap/handshake.h"
#include "common/text.h"

namespace ucc_safe {

// One process's claim to a rank.
struct Claim {
  std::uint64_t id = 0;
  int global_rank = 0;
  std::string process;  // "node7, pid 4411"
  std::string members;  // its view of the group's size and ranks
  std::string payload;
  void fields(auto& io) { io(id, global_rank, process, members, payload); }
};

struct HandshakeDecision {
  std::vector<std::uint64_t> claim_ids;  // of all claims that the leader read
  RoundReply outcome;
  void fields(auto& io) { io(claim_ids, outcome); }
};

std::string attempt_key(std::uint64_t nonce, const auto&... name) {
  return cat(hex(nonce), "/", name...);
}

// Blames `ranks` for not arriving in time or, given a `decode_error`, for unreadable records.
Failure missing_ranks_failure(const StoreClient& store_client, const std::vector<int>& ranks,
                              const std::string& decode_error);

// Reads the claims submitted under one nonce. Each is stored under a ticket drawn from a counter.
class Claims {
 public:
  Claims(StoreClient& store_client, std::uint64_t nonce)
      : store_client_(store_client), nonce_(nonce) {}

  int read_new();  // returns how many more were read
  std::int64_t count_up_to(std::int64_t ticket) const {
    return std::distance(tickets_read_.begin(), tickets_read_.upper_bound(ticket));
  }
  bool complete() const { return std::ssize(tickets_read_) >= largest_size_; }
  const std::string& decode_error() const { return decode_error_; }

  // A rank that is claimed twice, or a disagreement on the group's ranks.
  std::optional<Failure> conflict() const;
  std::vector<int> missing() const;  // global ranks
  HandshakeDecision decision() const;

 private:
  void add(std::int64_t ticket, const std::string& bytes);

  StoreClient& store_client_;
  std::uint64_t nonce_;
  std::set<std::int64_t> tickets_read_;
  std::multimap<int, Claim> claims_;                      // by group rank
  int largest_size_ = store_client_.group_info().size();  // ours, or any claim's
  std::string decode_error_;
};

}  // namespace ucc_safe
