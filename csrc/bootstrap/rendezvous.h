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
  Rendezvous(Meeting& meeting, const std::string& payload);

  Meeting& meeting() { return meeting_; }
  const Party& party() const { return meeting_.party(); }
  std::uint64_t nonce() const { return roll_.nonce; }
  const std::vector<std::string>& first_payloads() const { return roll_.payloads; }

  std::vector<std::string> allgather(const std::string& payload, Seconds limit = kForever);

  // After the last round: removes our keys, and keeps the first rank, which may host the store,
  // until all have read them.
  void finish();

  // Instead of a round: the other members get `failure` from theirs.
  void abandon(const Failure& failure);

 private:
  static constexpr int kAll = -1;

  void write(int rank, const Contribution& contribution);
  std::optional<Contribution> read(int rank);
  Contribution gather(const std::string& own_payload, Seconds limit);
  Contribution await_gathered(Seconds limit);
  Failure explain_silence(Seconds limit);
  void await_readers(Seconds limit, const Watch& watch = [] {});

  Meeting& meeting_;
  Roll roll_;
  std::uint32_t round_ = 0;
  bool round_open_ = false;  // this rank has not yet done its part of round_
  bool over_ = false;
};

// A whole rendezvous of ranks 0 to size - 1, with a round for each of one or more payloads.
std::vector<std::vector<std::string>> allgather_all(std::shared_ptr<Store> store, int rank,
                                                    int size,
                                                    const std::vector<std::string>& payloads,
                                                    Seconds timeout, Watch watch);

}  // namespace ucc_safe
