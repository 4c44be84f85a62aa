// The validated out-of-band allgather.
#pragma once

#include "bootstrap/handshake.h"
#include "bootstrap/store_client.h"

namespace ucc_safe {

// Members write one key a round; the first rank gathers them and writes one key back, so a round
// costs O(n) store operations in all. A failure on any member becomes the same error on all. For
// one thread.
class Rendezvous {
 public:
  // Waits for all members, and exchanges the first payloads.
  Rendezvous(StoreClient& store_client, const std::string& payload);

  StoreClient& store_client() { return store_client_; }
  const GroupInfo& group_info() const { return store_client_.group_info(); }
  std::uint64_t nonce() const { return handshake_.nonce; }
  const std::vector<std::string>& first_payloads() const { return handshake_.payloads; }

  std::vector<std::string> allgather(const std::string& payload, Seconds limit = kForever);

  // After the last round: removes our keys, and keeps the first rank, which may host the store,
  // until all have read them.
  void finish();

  // Instead of a round: the other members get `failure` from theirs.
  void abandon(const Failure& failure);

 private:
  static constexpr int kAll = -1;

  void write(int rank, const RoundReply& reply);
  std::optional<RoundReply> read(int rank);
  RoundReply gather(const std::string& own_payload, Seconds limit);
  RoundReply await_gathered(Seconds limit);
  Failure explain_silence(Seconds limit);
  void await_readers(Seconds limit, const CancelCheck& cancel_check = [] {});

  StoreClient& store_client_;
  HandshakeResult handshake_;
  std::uint32_t round_ = 0;
  bool round_open_ = false;  // this rank has not yet done its part of round_
  bool over_ = false;
};

// A whole rendezvous of ranks 0 to size - 1, with a round for each of one or more payloads.
std::vector<std::vector<std::string>> allgather_all(std::shared_ptr<Store> store, int rank,
                                                    int size,
                                                    const std::vector<std::string>& payloads,
                                                    Seconds timeout, CancelCheck cancel_check);

}  // namespace ucc_safe
