#include "tensors/storage_guard.h"

#include <mutex>
#include <unordered_map>

#include "common/process.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

// The storages that we have made non-resizable, and the number of guarded tensors in each.
struct LockedStorages {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, std::size_t> users;
};

// Returns false if the storage was not resizable to begin with.
bool lock_size(c10::StorageImpl* storage) {
  auto& all = per_process<LockedStorages>();
  const std::scoped_lock lock(all.mutex);
  if (!storage->resizable() && !all.users.contains(storage)) {
    return false;
  }
  ++all.users[storage];
  storage->set_resizable(false);
  return true;
}

void unlock_size(c10::StorageImpl* storage) {
  auto& all = per_process<LockedStorages>();
  const std::scoped_lock lock(all.mutex);
  // In a forked child, the map is empty.
  if (const auto found = all.users.find(storage);
      found != all.users.end() && --found->second == 0) {
    all.users.erase(found);
    storage->set_resizable(storage->allocator() != nullptr);
  }
}

}  // namespace

StorageGuard::StorageGuard(TensorOps& ops) : given_(ops) {
  const BelowAutograd guard;
  for (TensorOp& tensor_op : ops) {
    for (TensorArgs* args : {&tensor_op.in, &tensor_op.out}) {
      for (at::Tensor& tensor : args->tensors) {
        if (!tensor.has_storage()) {
          continue;
        }
        tensor = tensor.tensor_data();
        if (lock_size(tensor.storage().unsafeGetStorageImpl())) {
          locked_.push_back(tensor.storage());
        }
      }
    }
  }
}

void StorageGuard::end() noexcept {
  if (!std::exchange(ended_, true)) {
    for (const c10::Storage& storage : locked_) {
      unlock_size(storage.unsafeGetStorageImpl());
    }
  }
}

}  // namespace ucc_safe
