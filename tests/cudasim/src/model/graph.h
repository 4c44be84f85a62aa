// Captured work, and its replay.
#pragma once

#include <vector>

#include "model/sequence.h"

namespace cudasim {

struct Graph {
  struct Node {
    std::size_t lane;  // counts the streams of the capture, whose origin is 0
    Nodes after;
    Stream::Operation operation;
    std::shared_ptr<Sequence> sequence;  // may be null
  };

  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

class ExecutableGraph {
 public:
  explicit ExecutableGraph(const Graph& graph) : graph_(graph) {}

  // Branches run side by side, and launches one after another.
  void launch(Stream& stream);

 private:
  const Graph graph_;
  std::mutex mutex_;
  std::vector<Stream*> branches_;
  Point last_launch_;
};

}  // namespace cudasim
