#include "engines/local/local_engine.h"

namespace ucc_safe {
namespace {

class LocalEngine final : public NodeEngine, Channel {
 public:
  Limits limits() const override { return {4 * kMiB, 4 * kMiB, 4 * kMiB}; }

  Task exchange(Round& round) override {
    if (round.header == nullptr) {
      co_await until([] { return true; });  // yield, so that a large call runs in short steps
    } else {
      round.header->all[0] = round.header->own;
      round.header->check();
    }
  }

  // Unused: P2PMatcher delivers messages to its own rank without a channel.
  Channel& channel() override { return *this; }
  std::size_t max_frame() const override { return 0; }
  bool try_send(int /*peer*/, ConstBytes /*head*/, ConstBytes /*body*/) override { return false; }
  std::size_t unflushed(int /*peer*/) override { return 0; }
  bool poll(Receiver& /*receiver*/) override { return false; }
};

}  // namespace

std::unique_ptr<Engine> make_local_engine() { return std::make_unique<LocalEngine>(); }

}  // namespace ucc_safe
