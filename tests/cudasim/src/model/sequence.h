// Operations that run in the order of their launch, whichever stream or graph they are in.
#pragma once

#include "model/stream.h"

namespace cudasim {

// A graph that holds one of the operations shares the ownership of the sequence.
class Sequence : public std::enable_shared_from_this<Sequence> {
 public:
  Point enqueue(Stream& stream, Stream::Operation operation);
  Point last();

 private:
  std::mutex mutex_;
  Point last_;
};

}  // namespace cudasim
