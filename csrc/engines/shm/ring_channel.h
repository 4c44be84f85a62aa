// A ring buffer per ordered pair of ranks, so that a sender killed in mid-write blocks no other.
#pragma once

#include "engines/engine.h"
#include "engines/shm/layout.h"

namespace ucc_safe::shm {

class RingChannel final : public Channel {
 public:
  explicit RingChannel(const Node& node) : node_(node) {}

  std::size_t max_frame() const override;
  bool try_send(int peer, ConstBytes head, ConstBytes body) override;
  std::size_t unflushed(int /*peer*/) override { return 0; }
  bool poll(Receiver& receiver) override;

 private:
  Cursors& cursors(int owner, int peer) const;
  std::byte* ring(int from, int to) const;

  const Node& node_;
};

}  // namespace ucc_safe::shm
