#include "engines/network_engine.h"

namespace ucc_safe {

NetworkEngine::NetworkEngine(int rank, int size)
    : rank_(rank),
      size_(size),
      record_size_(sizeof(Header) + (size <= 32 ? 168 : 40)),
      own_record_(record_size_),
      records_(record_size_ * size) {}

Engine::Traits NetworkEngine::network_traits() const {
  Traits traits;
  traits.max_peer_bytes = std::clamp(round_down(8 * kMiB / size_, kCacheLine), 16 * kKiB, 2 * kMiB);
  traits.max_shared_bytes =
      std::max(traits.max_peer_bytes, round_down(16 * kMiB / size_, kCacheLine));
  // With two ranks, one shot moves no more data than reduce-scatter and allgather.
  traits.one_shot_bytes = size_ == 2 ? 128 * kKiB : std::max<std::size_t>(64 * kKiB / size_, 32);
  traits.needs_drain = true;
  return traits;
}

Task NetworkEngine::exchange(Round& round) {
  const bool is_inline = round.header != nullptr && fits_inline(round);
  if (is_inline || (round.header != nullptr && round.header->needed)) {
    co_await exchange_records(round.header->own, is_inline ? round.out[0] : ConstBytes());
    for (int member = 0; member < size_; ++member) {
      std::memcpy(&round.header->all[member], record_of(member) + offsetof(Header, fingerprint),
                  sizeof(Fingerprint));
    }
    round.header->check();
  }
  if (!is_inline) {
    assign_receive_buffers(round);
    unconfirmed_ = true;
    co_await alltoall(round);
    co_return;
  }
  for (int member = 0; member < size_; ++member) {
    Round::Inbound& inbound = round.in[member];
    inbound.data = record_of(member) + sizeof(Header);
    if (member != rank_ && inbound.into != nullptr) {
      copy_bytes(inbound.into, {inbound.data, inbound.size});
    }
  }
}

Task NetworkEngine::commit() {
  if (std::exchange(unconfirmed_, false)) {
    const Fingerprint none;
    co_await exchange_records(none, {});
  }
}

bool NetworkEngine::fits_inline(const Round& round) const {
  const std::size_t room = record_size_ - sizeof(Header);
  for (int member = 0; member < size_; ++member) {
    if ((member == rank_ ? round.out[0].size() : round.in[member].size) > room) {
      return false;
    }
  }
  return round.shared;
}

void NetworkEngine::assign_receive_buffers(Round& round) {
  round.out[rank_] = {};
  round.in[rank_] = {};
  std::size_t total = 0;
  for (const Round::Inbound& inbound : round.in) {
    total += inbound.into == nullptr ? round_up(inbound.size, kCacheLine) : 0;
  }
  std::byte* next = scratch_.reserve(total);
  for (Round::Inbound& inbound : round.in) {
    if (inbound.into == nullptr) {
      inbound.into = std::exchange(next, next + round_up(inbound.size, kCacheLine));
    }
    inbound.data = inbound.into;
  }
}

Task NetworkEngine::exchange_records(const Fingerprint& fingerprint, ConstBytes payload) {
  ++exchanges_;
  std::byte* own = own_record_.data();
  copy_bytes(own + offsetof(Header, fingerprint), bytes_of(fingerprint));
  copy_bytes(own + sizeof(Header), payload);
  copy_bytes(own, bytes_of(expected_checksum(own, rank_)));
  co_await allgather(own_record_, records_);
  for (int member = 0; member < size_; ++member) {
    const std::uint64_t checksum = expected_checksum(record_of(member), member);
    if (std::memcmp(record_of(member), &checksum, sizeof checksum) != 0) {
      throw EngineError("it reported success, but delivered wrong data");
    }
  }
}

std::uint64_t NetworkEngine::expected_checksum(const std::byte* record, int writer) const {
  std::uint64_t checksum = mix(mix(0, exchanges_), writer);
  for (std::size_t offset = sizeof checksum; offset < record_size_; offset += sizeof checksum) {
    std::uint64_t word = 0;
    std::memcpy(&word, record + offset, sizeof word);
    checksum = mix(checksum, word);
  }
  return checksum;
}

}  // namespace ucc_safe
