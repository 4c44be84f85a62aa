#include "model/capture.h"

namespace cudasim {
namespace {

struct Captures {
  bool invalidate_if(const auto& forbids) {
    const std::scoped_lock lock(mutex);
    bool any = false;
    for (const auto& capture : ongoing) {
      if (forbids(*capture)) {
        any = capture->invalidated = true;
      }
    }
    return any;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<Capture>> ongoing;
  std::atomic<std::uint64_t> begun{0};
};

}  // namespace

void Capture::begin(Stream& origin, Mode mode) {
  auto& captures = the<Captures>();
  const std::shared_ptr<Capture> capture(new Capture(++captures.begun, mode, origin));
  capture->order(origin, {});
  const std::scoped_lock lock(captures.mutex);
  captures.ongoing.push_back(capture);
}

Capture::Mode& Capture::mode_of_thread() {
  thread_local Mode mode = Mode::Global;
  return mode;
}

bool Capture::forbids_unsafe_call() {
  const Mode own = mode_of_thread();
  return own != Mode::Relaxed && the<Captures>().invalidate_if([own](const Capture& capture) {
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != Mode::Relaxed
               : capture.mode == Mode::Global && own == Mode::Global;
  });
}

bool Capture::forbids_synchronizing(int device) {
  return the<Captures>().invalidate_if(
      [device](const Capture& capture) { return capture.origin->device == device; });
}

Point Capture::add(Stream& stream, Stream::Operation operation,
                   std::shared_ptr<Sequence> sequence) {
  const std::scoped_lock lock(mutex_);
  if (ended) {
    return {};
  }
  Lane& lane = lane_of(stream);
  graph->nodes.push_back({lane.number, lane.last, std::move(operation), std::move(sequence)});
  lane.last = {graph->nodes.size() - 1};
  return {shared_from_this(), lane.last};
}

Point Capture::tail(Stream& stream) {
  const std::scoped_lock lock(mutex_);
  return ended ? Point{} : Point{shared_from_this(), lane_of(stream).last};
}

void Capture::order(Stream& stream, const Point& point) {
  const std::scoped_lock lock(mutex_);
  if (!ended) {
    lane_of(stream).last.insert(point.nodes.begin(), point.nodes.end());
  }
}

Capture::Ending Capture::end() {
  {
    const std::scoped_lock lock(the<Captures>().mutex);
    std::erase(the<Captures>().ongoing, shared_from_this());
  }
  const std::scoped_lock lock(mutex_);
  ended = true;
  for (const auto& [stream, lane] : lanes_) {
    stream->set_capture(nullptr);
  }
  if (!invalidated && is_joined()) {
    return Ending::Complete;
  }
  delete graph;
  return invalidated ? Ending::Invalidated : Ending::Unjoined;
}

Capture::Lane& Capture::lane_of(Stream& stream) {
  const auto [found, is_new] = lanes_.try_emplace(&stream, Lane{lanes_.size(), {}});
  if (is_new) {
    stream.set_capture(shared_from_this());
  }
  return found->second;
}

// Whether the origin comes after every node. A node only comes after earlier ones.
bool Capture::is_joined() {
  Nodes reached = lane_of(*origin).last;
  for (std::size_t node = graph->nodes.size(); node-- > 0;) {
    if (!reached.contains(node)) {
      return false;
    }
    reached.insert(graph->nodes[node].after.begin(), graph->nodes[node].after.end());
  }
  return true;
}

}  // namespace cudasim
