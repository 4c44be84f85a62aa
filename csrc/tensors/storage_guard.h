// Keeps the memory of an async call's tensors valid until the call ends.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// Holding a tensor is not enough: `x.data = y` replaces its memory and size, and a resize frees its
// memory. So the call gets its own views, and their storage is marked non-resizable. Used by one
// thread at a time.
class StorageGuard {
 public:
  // Replaces the dense tensors in `ops` with those views.
  explicit StorageGuard(TensorOps& ops);
  StorageGuard(const StorageGuard&) = delete;
  StorageGuard& operator=(const StorageGuard&) = delete;
  ~StorageGuard() { end(); }

  // Allows resizing again. It releases no tensor, so it never takes the GIL.
  void end() noexcept;

  // The ops with the caller's tensors. Autograd would reuse the memory of a tensor that has no
  // other reference.
  const TensorOps& given() const { return given_; }

 private:
  const TensorOps given_;
  c10::SmallVector<c10::Storage, 2> locked_;
  bool ended_ = false;
};

}  // namespace ucc_safe
