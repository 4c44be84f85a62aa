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
  using PayloadReader = std::function<void(const std::vector<std::string>&)>;

  // Waits for all ranks. This rank will listen on `relay_address`, or on all addresses if that is
  // empty, to pass large tables on.
  Rendezvous(StoreClient& store_client, const std::string& payload, std::string relay_address);

  StoreClient& store_client() { return store_client_; }
  const GroupInfo& group_info() const { return store_client_.group_info(); }
  std::uint64_t nonce() const { return handshake_.nonce; }
  void set_relay_address(std::string address) { relay_address_ = std::move(address); }

  // If any rank gave the constructor a payload, this must come first. `read` runs before they are
  // passed on, so that it can admit the hosts that will ask for them.
  void read_first_payloads(const PayloadReader& read) { expand(std::move(handshake_.reply), read); }

  std::vector<std::string> allgather(const std::string& payload, Seconds limit = kForever);

  // Call after the last round. Removes our keys. Rank 0, which may host the store, first waits
  // until all ranks have read them.
  void finish();

  // Call instead of the next round. The other ranks get `failure` from that round.
  void abandon(const Failure& failure);

 private:
  static constexpr int kAll = -1;  // in place of a rank: the gathered result of a round

  Relay relay() { return {store_client_, nonce(), round_, handshake_.keys}; }
  std::vector<std::string> expand(RoundReply reply, const PayloadReader& read);
  void write(int rank, const RoundReply& reply);
  std::optional<RoundReply> read(int rank);
  RoundReply gather(const std::string& own_payload, Seconds limit);
  RoundReply await_gathered(Seconds limit);
  Failure timeout_failure(Seconds limit);
  void await_readers(Seconds limit, const CancelCheck& cancel_check = [] {});

  StoreClient& store_client_;
  HandshakeResult handshake_;
  std::string relay_address_;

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
