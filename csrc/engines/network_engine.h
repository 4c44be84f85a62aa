// The base class of the UCC and Gloo engines.
#pragma once

#include "common/scratch.h"
#include "engines/engine.h"

namespace ucc_safe {

// A network library hangs or corrupts data when sizes differ, and may report success after a peer
// has died. So ranks first exchange fingerprints, in fixed-size records with a checksum. Small
// payloads are sent inline in those records. A collective that sent other data ends with a second
// exchange of records, which a failed rank never joins.
class NetworkEngine : public Engine {
 public:
  Task exchange(Round& round) final;
  Task commit() final;

 protected:
  NetworkEngine(int rank, int size);

  Traits network_traits() const;

  // Fills `all` with every rank's `own`, in O(log n) steps where the library can.
  virtual Task allgather(ConstBytes own, Bytes all) = 0;
  // Moves the data of `round`. Every Inbound has an `into`.
  virtual Task alltoall(const Round& round) = 0;

  const int rank_;
  const int size_;

 private:
  struct Header {
    std::uint64_t checksum = 0;
    Fingerprint fingerprint;
  };

  Task exchange_records(const Fingerprint& fingerprint, ConstBytes payload);
  std::uint64_t expected_checksum(const std::byte* record, int writer) const;
  bool fits_inline(const Round& round) const;
  void assign_receive_buffers(Round& round);
  const std::byte* record_of(int member) const { return &records_[member * record_size_]; }

  const std::size_t record_size_;
  std::vector<std::byte> own_record_;
  std::vector<std::byte> records_;
  std::uint64_t exchanges_ = 0;
  bool unconfirmed_ = false;
  Scratch scratch_;
};

}  // namespace ucc_safe
