// Frames over Gloo's send and recv.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engines/engine.h"

namespace ucc_safe {

// Those finish only inside wait(), and a wait that times out closes the connection for good. So two
// threads wait without limit, on buffers of their own. They share the Gloo group and may outlive
// the channel: the last of them destroys the group, and if one never returns, that is leaked.
class GlooChannel final : public Channel {
 public:
  explicit GlooChannel(c10::intrusive_ptr<c10d::Backend> gloo);
  GlooChannel(const GlooChannel&) = delete;
  GlooChannel& operator=(const GlooChannel&) = delete;
  ~GlooChannel() override;

  std::size_t max_frame() const override;
  bool try_send(int peer, ConstBytes head, ConstBytes body) override;
  std::size_t unflushed(int peer) override;
  bool poll(Receiver& receiver) override;

  // Once all members have left: each ends the reading thread of the next.
  void hang_up();

 private:
  struct Shared;

  void enqueue(int peer, ConstBytes head, ConstBytes body);

  std::shared_ptr<Shared> shared_;
  bool has_writer_ = false;
};

}  // namespace ucc_safe
