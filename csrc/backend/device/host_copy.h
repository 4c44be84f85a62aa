// Between a step on a device and its twin in pinned host memory. The copies are enqueued on the
// current stream.
#pragma once

#include "backend/plan.h"

namespace ucc_safe {

Step make_twin(const Step& step);
// The twin's inputs are good once the stream has got this far. A sparse step waits for that.
void copy_to_host(const Step& step, Step& host);
void copy_from_host(const Step& host, const Step& step);

}  // namespace ucc_safe
