// Stream capture: what the streams in a capture are given goes into a graph, and does not run.
#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "model/graph.h"

namespace cudasim {

class Capture : public std::enable_shared_from_this<Capture> {
 public:
  enum class Mode { Global, ThreadLocal, Relaxed };  // as in cudaStreamCaptureMode
  enum class Ending { Complete, Invalidated, Unjoined };

  static void begin(Stream& origin, Mode mode);
  static Mode& mode_of_thread();

  // Each invalidates the captures that forbid such a call, and tells whether there were any.
  static bool forbids_unsafe_call();
  static bool forbids_synchronizing(int device);

  Point add(Stream& stream, Stream::Operation operation, std::shared_ptr<Sequence> sequence = {});
  Point tail(Stream& stream);
  // The point is one of this capture's. A stream from outside joins the capture.
  void order(Stream& stream, const Point& point);
  // Frees the graph unless it is complete.
  Ending end();

  const std::uint64_t id;
  const Mode mode;
  const std::thread::id thread = std::this_thread::get_id();
  Stream* const origin;
  Graph* const graph = new Graph;
  std::atomic<bool> invalidated{false};
  std::atomic<bool> ended{false};

 private:
  struct Lane {
    std::size_t number;
    Nodes last;  // what its next node comes after
  };

  Capture(std::uint64_t id, Mode mode, Stream& origin) : id(id), mode(mode), origin(&origin) {}
  Lane& lane_of(Stream& stream);
  bool is_joined();

  std::mutex mutex_;
  std::map<Stream*, Lane> lanes_;
};

}  // namespace cudasim
