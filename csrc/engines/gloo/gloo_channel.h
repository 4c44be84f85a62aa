// A Channel over Gloo's send and recv.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engines/engine.h"

namespace ucc_safe {

// Gloo's send and recv complete only inside wait(), and a wait that times out closes the connection
// permanently. So a reader and a writer thread wait without a timeout, on buffers of their own.
// They share ownership of the Gloo group and may outlive the channel.
class GlooChannel final : public Channel {
 public:
  static constexpr int kTags = 2;  // it uses Gloo's tags below this

  explicit GlooChannel(c10::intrusive_ptr<c10d::Backend> gloo);
  GlooChannel(const GlooChannel&) = delete;
  GlooChannel& operator=(const GlooChannel&) = delete;
  ~GlooChannel() override;

  std::size_t max_frame() const override;
  bool try_send(int peer, ConstBytes head, ConstBytes body) override;
  std::size_t unflushed(int peer) override;
  bool poll(Receiver& receiver) override;

  // Closes the connections, which ends both threads and all work of the Gloo group.
  void disconnect();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  bool has_writer_ = false;
};

}  // namespace ucc_safe
