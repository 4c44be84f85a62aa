// Keeps the memory of an async call's tensors valid until the call ends, and notices writes to it.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// Calls run one after another if they are a group's collectives, or its sends, or its recvs.
using CallQueue = std::pair<const void*, CallKind>;

// Whether an unfinished call outside the queue `except` overwrites this CPU tensor's whole storage.
bool is_pending_output(const at::Tensor& tensor, CallQueue except = {});
// Raises ValueError if an input is such a tensor, and the call would not wait for it.
void check_inputs_are_ready(const TensorOps& ops, const void* group);

// Tells autograd that the call overwrites its outputs. Call it once for each call, before its
// StorageGuard exists. `group` only tells groups apart.
void bump_versions(const TensorOps& ops, const void* group);

// Holding a tensor is not enough: `x.data = y` replaces its memory and size, and a resize frees its
// memory. So the call gets its own views, and their storage is marked non-resizable. Used by one
// thread at a time.
class StorageGuard {
 public:
  // Replaces the dense tensors in `ops` with those views.
  StorageGuard(TensorOps& ops, const void* group);
  StorageGuard(const StorageGuard&) = delete;
  StorageGuard& operator=(const StorageGuard&) = delete;
  ~StorageGuard() { end(); }

  // Throws if one of torch's in-place operations has changed a tensor that covers its storage. A
  // later call that runs after this one does not count.
  void check_unmodified() const;

  // An operator whose `out=` cannot be resized raises only after it has set the new sizes, which
  // reach past the memory. This gives such a tensor the sizes of its view again.
  void restore_shapes() const;

  // Allows resizing again. It releases no tensor, so it never takes the GIL.
  void end() noexcept;

  // The ops with the caller's tensors. Autograd would reuse the memory of a tensor that has no
  // other reference.
  const TensorOps& given() const { return given_; }

 private:
  struct Use {
    bool is_still_given() const { return given->unsafe_storage().is_alias_of(storage); }

    c10::Storage storage;
    at::Tensor view;
    c10::TensorImpl* given = nullptr;  // the caller's tensor, which given_ keeps alive
    CallQueue queue;
    bool is_writer = false;                 // counted by is_pending_output()
    std::optional<std::uint32_t> writes{};  // by others, before the call; set if they are watched
  };

  const TensorOps given_;
  c10::SmallVector<Use, 2> uses_;
  bool ended_ = false;
};

// Runs `move`, which moves `storage` to other memory and frees the old. Calls may still be using
// that, so it is returned instead. Calls that write to it meanwhile see is_being_moved().
at::DataPtr move_keeping_memory(const c10::Storage& storage, const std::function<void()>& move);
bool is_being_moved(const c10::Storage& storage);

}  // namespace ucc_safe
