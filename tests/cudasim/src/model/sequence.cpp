#include "model/sequence.h"

#include "model/capture.h"

namespace cudasim {

Point Sequence::enqueue(Stream& stream, Stream::Operation operation) {
  if (const auto capture = stream.capture()) {
    return capture->add(stream, std::move(operation), shared_from_this());
  }
  const std::scoped_lock lock(mutex_);
  stream.wait_for(last_);
  return last_ = stream.enqueue(std::move(operation));
}

Point Sequence::last() {
  const std::scoped_lock lock(mutex_);
  return last_;
}

}  // namespace cudasim
