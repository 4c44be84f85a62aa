// Builds and runs a collective's rounds among the ranks of one node.
#pragma once

#include "engines/engine.h"

namespace ucc_safe {

// Start a round with per_peer() (separate data for each peer) or shared() (the same for all), add
// send() and expect() calls, then co_await run().
class Rounds {
 public:
  Rounds(NodeEngine& engine, int rank, int size)
      : engine_(engine), limits_(engine.limits()), rank_(rank), size_(size) {}

  const NodeEngine::Limits& limits() const { return limits_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // The header is sent with the next round.
  void attach_header(CallHeader& header) { header_ = &header; }

  void per_peer() { reset(false, {}); }
  void shared(ConstBytes own) { reset(true, own); }
  void send(int member, ConstBytes bytes) { round_.out[member] = bytes; }
  void expect(int member, Bytes into) { round_.in[member] = {into.size(), into.data()}; }
  void expect_from_all(std::size_t size) { round_.in.assign(size_, {size, nullptr}); }

  Task run() {
    round_.header = std::exchange(header_, nullptr);
    return engine_.exchange(round_);
  }

  const std::byte* received(int member) const { return round_.in[member].data; }

  // The data from each rank, in rank order, with `own` for this rank.
  std::span<const std::byte* const> sources(const std::byte* own) {
    sources_.resize(size_);
    for (int member = 0; member < size_; ++member) {
      sources_[member] = member == rank_ ? own : received(member);
    }
    return sources_;
  }

 private:
  void reset(bool shared, ConstBytes out) {
    round_.shared = shared;
    round_.out.assign(size_, out);
    round_.in.assign(size_, {});
  }

  NodeEngine& engine_;
  const NodeEngine::Limits limits_;
  const int rank_;
  const int size_;
  Round round_;
  CallHeader* header_ = nullptr;
  std::vector<const std::byte*> sources_;
};

}  // namespace ucc_safe
