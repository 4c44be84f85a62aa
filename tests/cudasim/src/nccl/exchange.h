// The transfers of one collective, or of a group's messages, and what an abort makes of them.
#pragma once

#include <deque>
#include <map>

#include "nccl/communicator.h"

namespace cudasim::nccl {

// Fills with a pattern that is a finite, nonzero number in every type.
void write_garbage(std::span<std::byte> bytes);

// Transfers that go on at once. Those to or from one peer keep their order.
class Exchange {
 public:
  enum class Outcome {
    Complete,
    Garbage,  // a peer aborted its kernel, which let this one end
    Stopped,  // this rank aborted, or its context is poisoned
  };

  Exchange(const Communicator& communicator, Traffic traffic);

  void send(int peer, const std::byte* bytes, std::size_t size);
  void receive(int peer, std::byte* bytes, std::size_t size);
  Outcome finish();

 private:
  struct Transfer {
    Abandoned* abandoned;
    std::uint64_t number;
    const std::byte* source;  // null in a receive
    std::byte* target;        // null in a send
    std::size_t size;
    std::size_t moved = 0;
  };

  struct Line {
    bool sends;
    Pipe* pipe;

    auto operator<=>(const Line&) const = default;
  };

  void add(Line line, const std::byte* source, std::byte* target, std::size_t size);
  // Tells whether anything happened.
  bool advance(Line line, std::deque<Transfer>& queue);
  void abandon();

  const Communicator& communicator_;
  const Traffic traffic_;
  const std::uint64_t collective_;
  std::map<Line, std::deque<Transfer>> queues_;
  bool got_garbage_ = false;
};

}  // namespace cudasim::nccl
