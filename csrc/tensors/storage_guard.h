// Keeps the memory of a call's tensors in place while the caller runs on.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// Holding a tensor is not enough: `x.data = y` gives it other memory and another size, and a resize
// frees its memory. So the call gets views of its own, and torch refuses to resize their storage.
// For one thread at a time.
class StorageGuard {
 public:
  // Puts those views in the place of the steps' dense tensors.
  explicit StorageGuard(TensorOps& ops);
  StorageGuard(const StorageGuard&) = delete;
  StorageGuard& operator=(const StorageGuard&) = delete;
  ~StorageGuard() { end(); }

  // Allows resizing again. It lets go of no tensor, so it never takes the GIL.
  void end() noexcept;

  // With the caller's own tensors. Autograd would reuse the memory of one that nobody else held.
  const TensorOps& given() const { return given_; }

 private:
  const TensorOps given_;
  c10::SmallVector<c10::Storage, 2> fixed_;
  bool ended_ = false;
};

}  // namespace ucc_safe
