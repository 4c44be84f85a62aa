// The faults that a test has asked of this process's NCCL.
#pragma once

#include <atomic>

namespace cudasim::nccl {

struct Faults {
  // Each of these three applies once.
  std::atomic<double> start_delay{0};  // in seconds
  std::atomic<bool> start_fails{false};
  std::atomic<bool> reduction_is_wrong{false};

  // Communicators with a lower id report a remote error.
  std::atomic<int> broken_communicators{0};
};

inline Faults faults;

}  // namespace cudasim::nccl
