// Keeps the network busy, by working on several chunks of a call at once.
#pragma once

#include "collectives/network.h"
#include "collectives/op.h"

namespace ucc_safe {

// Each chunk passes through three stages. `before` and `after` may use the node's shared memory, so
// they run one at a time, in an order that all ranks share. `across` may use only the network, and
// runs for all slots at once.
class Pipeline {
 public:
  Pipeline(const Op& op, Network& network) : op_(op), network_(network) {}
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  virtual ~Pipeline() = default;

  // Starts with the check.
  Task run();

 protected:
  using Slot = Network::Slot;

  static std::size_t count_chunks(std::size_t bytes, std::size_t chunk_size) {
    return round_up(bytes, chunk_size) / chunk_size;
  }

  // The size that cuts `bytes` into so many `pieces`, within the range that transports handle well.
  static std::size_t message_size(std::size_t bytes, std::size_t pieces) {
    return std::clamp(round_up(bytes / pieces, kCacheLine), 64 * kKiB, 512 * kKiB);
  }

  virtual std::size_t chunks() const = 0;
  virtual Task before(Slot& slot) = 0;
  virtual Task across(Slot& slot) = 0;
  virtual Task after(Slot& /*slot*/) { co_return; }

  const Op& op_;
  Network& network_;

 private:
  Task finish(Task& task);

  std::array<Task, std::tuple_size_v<decltype(Network::slots)>> in_flight_;
};

template <typename Stages>
Task run_pipeline(const Op& op, Network& network) {
  Stages stages(op, network);
  co_await stages.run();
}

}  // namespace ucc_safe
