// Keeps the memory of a call's tensors in place while the caller runs on.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// Holding a tensor is not enough: `x.data = y` gives it other memory and another size, and a resize
// frees its memory. So the call gets views of its own, and torch refuses to resize their storage.
// For one thread at a time.
class Custody {
 public:
  // Puts those views in the place of the steps' dense tensors.
  explicit Custody(Steps& steps);
  Custody(const Custody&) = delete;
  Custody& operator=(const Custody&) = delete;
  ~Custody() { end(); }

  // Allows resizing again. It lets go of no tensor, so it never takes the GIL.
  void end() noexcept;

  // With the caller's own tensors. Autograd would reuse the memory of one that nobody else held.
  const Steps& given() const { return given_; }

 private:
  const Steps given_;
  c10::SmallVector<c10::Storage, 2> fixed_;
  bool ended_ = false;
};

}  // namespace ucc_safe
