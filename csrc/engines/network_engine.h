// The interface of the UCC and Gloo engines.
#pragma once

#include "engines/engine.h"

namespace ucc_safe {

// Messages that a rank sends and receives at the same time. Those between two ranks with the same
// tag match in order. A receive may be longer than its message, and the rest is then undefined.
struct Step {
  template <typename View>
  struct Message {
    int peer = 0;
    View bytes;
  };

  // These skip empty messages.
  void send(int peer, ConstBytes bytes) { add(sends, peer, bytes); }
  void receive(int peer, Bytes bytes) { add(receives, peer, bytes); }
  bool empty() const { return sends.empty() && receives.empty(); }

  int tag = 0;  // below kTags
  std::vector<Message<ConstBytes>> sends{};
  std::vector<Message<Bytes>> receives{};

  static constexpr int kTags = 64;

 private:
  static void add(auto& messages, int peer, auto bytes) {
    if (!bytes.empty()) {
      messages.push_back({peer, bytes});
    }
  }
};

// A network library hangs or corrupts data when sizes differ, and may report success after a peer
// has died. The guard's check and commit make up for that.
class NetworkEngine : public Engine {
 public:
  // Steps with different tags may be in flight together.
  virtual Task transfer(const Step& step) = 0;
  // Call while waiting for something else, since peers may need an acknowledgement from this rank.
  virtual void poll_if_idle() {}

  // Whether the user has asked for the library's own reductions, in an order of its choice.
  virtual bool has_own_sums() const { return false; }
  // `blocks` has one block of floats or doubles for each rank. Sums this rank's block into `own`,
  // and then, if `gathers`, replaces all blocks with their sums.
  virtual Task sum(Bytes /*blocks*/, Bytes /*own*/, bool /*is_double*/, bool /*gathers*/) {
    throw std::logic_error("this engine has no reductions");
  }
};

}  // namespace ucc_safe
