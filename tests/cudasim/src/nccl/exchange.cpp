#include "nccl/exchange.h"

namespace cudasim::nccl {

void write_garbage(std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{0x5A}); }

Exchange::Exchange(const Communicator& communicator, Traffic traffic)
    : communicator_(communicator),
      traffic_(traffic),
      collective_(traffic == Traffic::Collectives
                      ? communicator.fabric->count_collective(communicator.rank)
                      : 0) {}

void Exchange::send(int peer, const std::byte* bytes, std::size_t size) {
  add({true, &communicator_.fabric->pipe(traffic_, communicator_.rank, peer)}, bytes, nullptr,
      size);
}

void Exchange::receive(int peer, std::byte* bytes, std::size_t size) {
  add({false, &communicator_.fabric->pipe(traffic_, peer, communicator_.rank)}, nullptr, bytes,
      size);
}

// All transfers of a collective share its fate, since garbage travels round NCCL's ring. So one
// rank's abort also frees those that wait for a third rank.
void Exchange::add(Line line, const std::byte* source, std::byte* target, std::size_t size) {
  Pipe& pipe = *line.pipe;
  if (traffic_ == Traffic::Collectives) {
    queues_[line].push_back(
        {&communicator_.fabric->abandoned_collectives(), collective_, source, target, size});
  } else {
    queues_[line].push_back(
        {&pipe.messages, ++(line.sends ? pipe.sends : pipe.receives), source, target, size});
  }
}

Exchange::Outcome Exchange::finish() {
  for (Backoff backoff; !is_poisoned(communicator_.device);) {
    if (communicator_.aborted) {
      abandon();
      break;
    }
    bool moved = false;
    for (auto& [line, queue] : queues_) {
      moved |= advance(line, queue);
    }
    std::erase_if(queues_, [](const auto& one) { return one.second.empty(); });
    if (queues_.empty()) {
      return got_garbage_ ? Outcome::Garbage : Outcome::Complete;
    }
    moved ? void(backoff = {}) : backoff.nap();
  }
  return Outcome::Stopped;
}

bool Exchange::advance(Line line, std::deque<Transfer>& queue) {
  Transfer& next = queue.front();
  if (next.abandoned->covers(next.number)) {
    // A rank's transfer to itself may be in place, as at the root of a broadcast.
    const int rank = communicator_.rank;
    if (!line.sends && line.pipe != &communicator_.fabric->pipe(traffic_, rank, rank)) {
      write_garbage({next.target, next.size});
    }
    got_garbage_ = true;
    queue.pop_front();
    return true;
  }
  if (next.abandoned->cuts_off(next.number)) {
    return false;
  }
  const std::size_t rest = next.size - next.moved;
  const std::size_t size = line.sends ? line.pipe->write({next.source + next.moved, rest})
                                      : line.pipe->read({next.target + next.moved, rest});
  next.moved += size;
  if (size == rest && (!line.sends || line.pipe->drained())) {
    queue.pop_front();
    return true;
  }
  return size > 0;
}

void Exchange::abandon() {
  for (const auto& [line, queue] : queues_) {
    for (const Transfer& transfer : queue) {
      transfer.abandoned->add(transfer.number);
    }
  }
}

}  // namespace cudasim::nccl
