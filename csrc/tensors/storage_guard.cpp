#include "tensors/storage_guard.h"

#include <ATen/ops/resize_ops.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <unordered_map>

#include "common/process.h"
#include "tensors/staging.h"
#include "tensors/validation.h"

namespace ucc_safe {
namespace {

CallQueue queue_of(const TensorOp& tensor_op, const void* group) {
  const CallKind kind = tensor_op.signature.kind;
  return {group, is_message(kind) ? kind : CallKind::Barrier};
}

struct GuardedStorage {
  std::uint32_t foreign_writes(CallQueue queue) const {
    return version.current_version() - value_at(queued_writes, queue).value_or(0);
  }

  std::size_t users = 0;
  bool was_resizable = false;
  c10::VariableVersion version{c10::VariableVersion::DISABLED};  // of a tensor that covers it
  std::map<CallQueue, std::uint32_t> queued_writes;  // the increments of `version` by later calls
  c10::SmallVector<CallQueue, 1> writers;  // of the calls that will overwrite all of it on the host
};

struct GuardedStorages {
  std::atomic<bool> any{false};
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, GuardedStorage> by_storage;

  // Needs the mutex. In a forked child, the map is empty.
  GuardedStorage* find(const c10::Storage& storage) {
    const auto found = by_storage.find(storage.unsafeGetStorageImpl());
    return found == by_storage.end() ? nullptr : &found->second;
  }
};

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

// torch's resize_() sets the new sizes before it finds that the storage cannot grow, which leaves a
// tensor that reaches past its memory.
const at::Tensor& resize_unless_guarded(c10::DispatchKeySet keys, const at::Tensor& tensor,
                                        c10::SymIntArrayRef sizes,
                                        std::optional<at::MemoryFormat> format) {
  auto& all = per_process<GuardedStorages>();
  if (const auto known = c10::asIntArrayRefSlowOpt(sizes);
      all.any && known && tensor.has_storage()) {
    const std::scoped_lock lock(all.mutex);
    const std::int64_t count = c10::multiply_integers(*known);
    TORCH_CHECK(
        all.find(tensor.storage()) == nullptr || count <= 0 ||
            (tensor.storage_offset() + count) * tensor.itemsize() <= tensor.storage().nbytes(),
        "Trying to resize storage that is not resizable, because a ucc_safe call is using "
        "it; wait() for that first");
  }
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  return at::_ops::resize_::redispatch(keys & below, tensor, sizes, format);
}

void keep_during_move(void* /*memory*/) {}

}  // namespace

// NOLINTNEXTLINE(cert-err58-cpp,bugprone-throwing-static-initialization): torch's way to register
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("resize_", TORCH_FN(resize_unless_guarded));
}

bool is_pending_output(const at::Tensor& tensor, CallQueue except) {
  auto& all = per_process<GuardedStorages>();
  if (!all.any || !tensor.has_storage() || tensor.numel() == 0) {
    return false;
  }
  const std::scoped_lock lock(all.mutex);
  const GuardedStorage* const guarded = all.find(tensor.storage());
  return guarded != nullptr &&
         std::ranges::any_of(guarded->writers, [&](auto one) { return one != except; });
}

void check_inputs_are_ready(const TensorOps& ops, const void* group) {
  for (const TensorOp& tensor_op : ops) {
    for (const at::Tensor& tensor : (tensor_op.reads_out ? tensor_op.out : tensor_op.in).tensors) {
      UCC_SAFE_CHECK_ARGUMENT(!is_pending_output(tensor, queue_of(tensor_op, group)),
                              Argument{tensor_op.signature.kind, "the input"},
                              " is the output of another call that has not finished; wait() for "
                              "that first, or use two tensors");
    }
  }
}

void bump_versions(const TensorOps& ops, const void* group) {
  auto& all = per_process<GuardedStorages>();
  std::unique_lock lock(all.mutex, std::defer_lock);
  if (all.any) {
    lock.lock();
  }
  for (const TensorOp& tensor_op : ops) {
    for (const at::Tensor& tensor : tensor_op.out.tensors) {
      if (!tensor_op.writes_out || tensor.is_inference() || tensor.numel() == 0) {
        continue;
      }
      GuardedStorage* const guarded =
          lock && tensor.has_storage() ? all.find(tensor.storage()) : nullptr;
      const bool is_watched = guarded != nullptr && guarded->version.enabled();
      const std::uint32_t before = is_watched ? guarded->version.current_version() : 0;
      tensor.unsafeGetTensorImpl()->bump_version();
      if (is_watched) {  // `x.data` has a version of its own
        guarded->queued_writes[queue_of(tensor_op, group)] +=
            guarded->version.current_version() - before;
      }
    }
  }
}

StorageGuard::StorageGuard(TensorOps& ops, const void* group) : given_(ops) {
  // Forward-mode AD is off in the forward() of an autograd.Function. If that calls mark_dirty(),
  // torch counts a write when it returns. It is off in inference mode too, where we excuse only
  // outputs.
  const bool may_be_marked_dirty = !c10::AutogradState::get_tls_state().get_fw_grad_mode();
  const bool is_inference = c10::InferenceMode::is_enabled();
  const BelowAutograd guard;
  auto& all = per_process<GuardedStorages>();
  for (TensorOp& tensor_op : ops) {
    for (TensorArgs* args : {&tensor_op.in, &tensor_op.out}) {
      for (at::Tensor& tensor : args->tensors) {
        if (!tensor.has_storage()) {
          continue;
        }
        const c10::VariableVersion version = tensor.unsafeGetTensorImpl()->version_counter();
        Use& use =
            uses_.emplace_back(Use{tensor.storage(), tensor.tensor_data(),
                                   tensor.unsafeGetTensorImpl(), queue_of(tensor_op, group)});
        tensor = use.view;
        const std::scoped_lock lock(all.mutex);
        GuardedStorage& guarded = all.by_storage[use.storage.unsafeGetStorageImpl()];
        all.any = true;
        if (guarded.users++ == 0) {
          guarded.was_resizable = use.storage.resizable();
          use.storage.unsafeGetStorageImpl()->set_resizable(false);
        }
        if (!covers_storage(tensor)) {
          continue;
        }
        const bool is_output = args == &tensor_op.out;
        use.is_writer = is_output && tensor_op.writes_out && tensor.is_cpu();
        if (use.is_writer) {
          guarded.writers.push_back(use.queue);
        }
        if (version.enabled()) {
          guarded.version = guarded.version.enabled() ? guarded.version : version;
          use.writes = guarded.foreign_writes(use.queue) +
                       (may_be_marked_dirty && (is_output || !is_inference) ? 1 : 0);
        }
      }
    }
  }
}

void StorageGuard::check_unmodified() const {
  auto& all = per_process<GuardedStorages>();
  const std::scoped_lock lock(all.mutex);
  for (const Use& use : uses_) {
    if (!use.writes || ended_) {
      continue;
    }
    const GuardedStorage* const guarded = all.find(use.storage);
    // A version may also be set back, or count a write to new `.data`, or a change of shape.
    if (guarded != nullptr &&
        static_cast<std::int32_t>(guarded->foreign_writes(use.queue) - *use.writes) > 0 &&
        use.is_still_given() && use.given->dim() == use.view.dim()) {
      throw std::runtime_error(cat("a tensor of its ", call_name(given_[0].signature.kind),
                                   " was modified in place while the call was using it; wait() for "
                                   "the call first"));
    }
  }
}

void StorageGuard::restore_shapes() const {
  for (const Use& use : uses_) {
    c10::TensorImpl& given = *use.given;
    if (given.numel() > use.view.numel() && use.is_still_given() && given.is_contiguous() &&
        (given.storage_offset() + given.numel()) * given.itemsize() > use.storage.nbytes()) {
      given.set_sizes_and_strides(use.view.sizes(), use.view.strides());
    }
  }
}

void StorageGuard::end() noexcept {
  if (std::exchange(ended_, true)) {
    return;
  }
  auto& all = per_process<GuardedStorages>();
  const std::scoped_lock lock(all.mutex);
  for (const Use& use : uses_) {
    GuardedStorage* const guarded = all.find(use.storage);
    if (guarded != nullptr && use.is_writer) {
      guarded->writers.erase(std::ranges::find(guarded->writers, use.queue));
    }
    if (guarded != nullptr && --guarded->users == 0) {
      c10::StorageImpl* const storage = use.storage.unsafeGetStorageImpl();
      storage->set_resizable(guarded->was_resizable && storage->allocator() != nullptr);
      all.by_storage.erase(storage);
    }
  }
  all.any = !all.by_storage.empty();
}

at::DataPtr move_keeping_memory(const c10::Storage& storage, const std::function<void()>& move) {
  void* const address = storage.mutable_data();
  at::DataPtr memory = storage.set_data_ptr({address, address, keep_during_move, storage.device()});
  const auto undo_unless_moved = c10::make_scope_exit([&] {
    if (is_being_moved(storage)) {
      storage.set_data_ptr_noswap(std::move(memory));
    }
  });
  move();
  return is_being_moved(storage) ? at::DataPtr() : std::move(memory);
}

bool is_being_moved(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == keep_during_move;
}

}  // namespace ucc_safe
