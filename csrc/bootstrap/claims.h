// The handshake's records in the store, and the check that they form a valid group.
#pragma once

#include <map>

#include "bootstrap/handshake.h"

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

// The leader writes one for each page of tickets, so that no rank reads the ids of all.
struct HandshakeDecision {
  static constexpr std::int64_t kTicketsPerPage = 64;

  std::vector<std::uint64_t> claim_ids;  // of the claims on this page that the leader read
  RoundReply outcome;
  void fields(auto& io) { io(claim_ids, outcome); }
};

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
  RoundReply outcome() const;
  std::int64_t count() const { return std::ssize(claims_); }
  // The last page is there for a process that comes too late.
  std::vector<std::vector<std::uint64_t>> ids_by_page() const;

 private:
  void add(std::int64_t ticket, const std::string& bytes);

  StoreClient& store_client_;
  std::uint64_t nonce_;
  std::map<std::int64_t, std::uint64_t> tickets_read_;    // with each claim's id, or 0 if corrupt
  std::multimap<int, Claim> claims_;                      // by group rank
  int largest_size_ = store_client_.group_info().size();  // ours, or any claim's
  std::string decode_error_;
};

}  // namespace ucc_safe
