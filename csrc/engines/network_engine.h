// The safeguards that engines over a network share.
#pragma once

#include "common/scratch.h"
#include "engines/engine.h"

namespace ucc_safe {

// A network library hangs or corrupts data when sizes differ, and may report success after a peer
// has died. So fingerprints go first, in records of one fixed size that are checked by value, and
// small payloads ride in them. A collective that needed more than that ends with another exchange
// of records, which a member that failed never joins.
class NetworkEngine : public Engine {
 public:
  Task exchange(Round& round) final;
  Task confirm() final;

 protected:
  NetworkEngine(int rank, int size);

  Traits network_traits() const;

  // Fills `all` with every member's `own`, in O(log n) steps where the library can.
  virtual Task allgather(ConstBytes own, Bytes all) = 0;
  // Moves what the round describes. Every Inbound has its `into`.
  virtual Task alltoall(const Round& round) = 0;

  const int rank_;
  const int size_;

 private:
  struct Header {
    std::uint64_t checksum = 0;
    Fingerprint fingerprint;
  };

  Task swap_records(const Fingerprint& fingerprint, ConstBytes payload);
  std::uint64_t expected_checksum(const std::byte* record, int writer) const;
  bool rides(const Round& round) const;
  void place_inbound(Round& round);
  const std::byte* record_of(int member) const { return &records_[member * record_size_]; }

  const std::size_t record_size_;
  std::vector<std::byte> own_record_;
  std::vector<std::byte> records_;
  std::uint64_t swaps_ = 0;
  bool unconfirmed_ = false;
  Scratch scratch_;
};

}  // namespace ucc_safe
