// Allgather through the store, with every value validated. Used to create a group.
#pragma once

#include "bootstrap/handshake.h"
#include "bootstrap/store_client.h"

namespace ucc_safe {

// Each rank writes one key per round; rank 0 gathers them and writes one key back, so a round costs
// O(n) store operations and bytes in total. A failure on any rank raises the same error on all. Not
// thread-safe.
class Rendezvous {
 public:
  // Waits for all ranks, and exchanges the first payloads.
  Rendezvous(StoreClient& store_client, const std::string& payload);

  StoreClient& store_client() { return store_client_; }
  const GroupInfo& group_info() const { return store_client_.group_info(); }
  std::uint64_t nonce() const { return handshake_.nonce; }
  std::vector<std::string> first_payloads();  // call it once, if any rank gave a payload

  // Where this rank listens to relay large tables; "" for all addresses. Call it once the group's
  // hosts are admitted, and before the next round. It passes on the first payloads.
  void relay_from(std::string address);

  std::vector<std::string> allgather(const std::string& payload, Seconds limit = kForever);

  // Call after the last round. Removes our keys. Rank 0, which may host the store, first waits
  // until all ranks have read them.
  void finish();

  // Call instead of the next round. The other ranks get `failure` from that round.
  void abandon(const Failure& failure);

 private:
  static constexpr int kAll = -1;  // in place of a rank: the gathered result of a round

  Relay relay() { return {store_client_, nonce(), round_, handshake_.keys}; }
  std::vector<std::string> expand(RoundReply reply);
  void pass_on();
  void write(int rank, const RoundReply& reply);
  std::optional<RoundReply> read(int rank);
  RoundReply gather(const std::string& own_payload, Seconds limit);
  RoundReply await_gathered(Seconds limit);
  Failure timeout_failure(Seconds limit);
  void await_readers(Seconds limit, const CancelCheck& cancel_check = [] {});

  StoreClient& store_client_;
  HandshakeResult handshake_;
  std::string relay_address_;
  std::string unrelayed_;  // the last round's table, until it is passed on
  std::uint32_t round_ = 0;
  bool round_open_ = false;  // this rank has not yet written its key for round_
  bool finished_ = false;
};

// Runs a whole rendezvous of ranks 0 to size - 1, one round per payload (at least one).
std::vector<std::vector<std::string>> allgather_all(std::shared_ptr<Store> store, int rank,
                                                    int size,
                                                    const std::vector<std::string>& payloads,
                                                    Seconds timeout, CancelCheck cancel_check);

}  // namespace ucc_safe
