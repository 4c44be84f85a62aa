#include "tensors/mapped_memory.h"

#include <c10/core/CPUAllocator.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>

#include "common/process.h"
#include "tensors/staging.h"

namespace ucc_safe {
namespace {

bool may_be_mapped(const at::Tensor& tensor) {
  static const c10::DeleterFnPtr kOrdinary = c10::GetDefaultCPUAllocator()->raw_deleter();
  return tensor.is_cpu() && tensor.has_storage() &&
         tensor.storage().data_ptr().get_deleter() != kOrdinary && tensor.numel() > 0 &&
         !tensor._is_zerotensor();
}

// The kernel ORs the word with 0, atomically, and fails if it cannot write there.
bool is_writable(const std::byte* address) {
  int unwatched = 0;
  const auto word = round_down(reinterpret_cast<std::uintptr_t>(address), sizeof(int));
  return syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, 0, word,
                 FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_LT, 0)) >= 0 ||
         errno != EFAULT;
}

// A hundred times cheaper than reading the list of mappings. False if the kernel does not say.
bool is_private_page(std::uintptr_t address) {
  constexpr std::uint64_t kPresent = std::uint64_t{1} << 63;
  constexpr std::uint64_t kFileOrShared = std::uint64_t{1} << 61;
  const UniqueFd pages([] { return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC); });
  std::uint64_t page = 0;
  const auto offset = static_cast<off_t>(address / getpagesize() * sizeof page);
  return pread(pages.get(), &page, sizeof page, offset) > 0 &&
         (page & (kPresent | kFileOrShared)) == kPresent;
}

// The shared file that is mapped at `address`, and the offset there. `file` is 0 if there is none.
SharedMemory::Range find_mapping(std::uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    char* rest = nullptr;
    const std::uint64_t start = std::strtoull(line.c_str(), &rest, 16);
    if (address < start || address >= std::strtoull(rest + 1, &rest, 16)) {
      continue;
    }
    std::string permissions;
    std::uint64_t offset = 0;
    std::string device;
    std::string inode;
    std::string kernel;
    std::istringstream(rest) >> permissions >> std::hex >> offset >> device >> inode;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> kernel;
    return {permissions.ends_with('s') ? checksum(cat(kernel, device, " ", inode)) | 1 : 0,
            offset + address - start};
  }
  return {};
}

// Remembers each storage's mapping while the storage lives.
class MappingCache {
 public:
  SharedMemory::Range find(const c10::Storage& storage) {
    const auto address = reinterpret_cast<std::uintptr_t>(storage.data());
    const std::scoped_lock lock(mutex_);
    const Key key{storage.unsafeGetStorageImpl(), address};
    if (const auto known = entries_.find(key); known != entries_.end()) {
      return known->second.mapping;
    }
    if (entries_.size() >= prune_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
      prune_at_ = 2 * entries_.size() + 1;
    }
    const auto mapping = is_private_page(address) ? SharedMemory::Range() : find_mapping(address);
    entries_.emplace(key, Entry{storage.getWeakStorageImpl(), mapping});
    return mapping;
  }

 private:
  using Key = std::pair<const c10::StorageImpl*, std::uintptr_t>;

  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps its address from being reused
    SharedMemory::Range mapping;
  };

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::size_t prune_at_ = 0;
};

SharedMemory::Range first_shared(const TensorArgs& args) {
  for (const at::Tensor& tensor : args.tensors) {
    const auto mapping = may_be_mapped(tensor) ? per_process<MappingCache>().find(tensor.storage())
                                               : SharedMemory::Range();
    if (mapping.file != 0) {
      // Of a view with gaps, only the first element is sure to be covered.
      return {mapping.file, mapping.offset + tensor.storage_offset() * tensor.itemsize(),
              tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : tensor.itemsize()};
    }
  }
  return {};
}

}  // namespace

bool is_read_only(const at::Tensor& tensor) {
  if (!may_be_mapped(tensor)) {
    return false;
  }
  const ConstBytes extent = extent_of(tensor);
  return !is_writable(&extent.front()) || !is_writable(&extent.back());
}

SharedMemory shared_memory_of(const TensorOp& tensor_op) {
  const CallKind kind = tensor_op.signature.kind;
  // These give every rank the same bytes, or write on one rank alone, so sharing does no harm.
  if (kind == CallKind::Broadcast || kind == CallKind::AllGather || kind == CallKind::Gather ||
      is_message(kind)) {
    return {};
  }
  const SharedMemory::Range out = first_shared(tensor_op.out);
  return tensor_op.writes_out ? SharedMemory{first_shared(tensor_op.in), out}
                              : SharedMemory{out, {}};
}

}  // namespace ucc_safe
