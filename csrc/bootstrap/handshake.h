// How the ranks of a new group find each other in a store that may hold stale or corrupt keys.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/relay.h"

namespace ucc_safe {

struct RoundReply {
  bool failed = false;
  Failure failure;
  std::vector<std::string> payloads;  // one rank's, or everyone's, or one that stands for all
  TableDigest relayed{};              // in place of everyone's, if those are large

  void fields(auto& io) { io(failed, failure, payloads, relayed); }
  bool has_payloads_of(int ranks) const {
    return relayed.bytes > 0 || payloads.size() == 1 || std::ssize(payloads) == ranks;
  }
};

// Returns what stands for `reply` in the store, and is cheap for all ranks to read. Sets
// `reply.relayed` if its payloads must be relayed.
RoundReply shorten(RoundReply& reply, Relay relay);

struct HandshakeResult {
  std::uint64_t nonce = 0;  // random, and the same on all ranks
  RoundReply reply;
  std::vector<std::string> keys;  // written by this rank; erase them once all ranks have read
};

// Rank 0, the leader, announces a random nonce. Each process answers every announcement that it
// sees with a claim to its rank, which carries a random id. It accepts only a decision that lists
// that id, so keys left by an earlier attempt are never accepted. Throws a BootstrapError if ranks
// are missing, claimed twice or unreadable, or disagree on the group's ranks.
HandshakeResult handshake(StoreClient& store_client, const std::string& payload);

// The key under which a rank writes its RoundReply for a later round.
std::string round_key(std::uint64_t nonce, std::uint32_t round, int rank);

}  // namespace ucc_safe
