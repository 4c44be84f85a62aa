#include "model/graph.h"

namespace cudasim {

void ExecutableGraph::launch(Stream& stream) {
  const std::scoped_lock lock(mutex_);
  stream.wait_for(last_launch_);
  const Point start = stream.enqueue([] {});
  std::vector<Point> ends;
  for (const Graph::Node& node : graph_.nodes) {
    while (branches_.size() < node.lane) {
      branches_.push_back(&Stream::create(stream.device, 0, false));
    }
    Stream& lane = node.lane == 0 ? stream : *branches_[node.lane - 1];
    lane.wait_for(start);
    for (const std::size_t earlier : node.after) {
      lane.wait_for(ends[earlier]);
    }
    ends.push_back(node.sequence ? node.sequence->enqueue(lane, node.operation)
                                 : lane.enqueue(node.operation));
  }
  for (Stream* branch : branches_) {
    stream.wait_for(branch->tail());
  }
  last_launch_ = stream.enqueue([kept_until_here = graph_.user_objects] {});
}

}  // namespace cudasim
