#include "device/nccl_errors.h"

#include <dlfcn.h>

#include "common/error.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr int kNcclSuccess = 0;
constexpr int kNcclInProgress = 7;

// As the linker does for torch: a preloaded NCCL comes first.
template <typename Function>
Function* find_in_nccl(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (void* library = found ? nullptr : dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD)) {
    found = dlsym(library, name);
  }
  return reinterpret_cast<Function*>(found);
}

}  // namespace

void check_nccl_communicator(std::uintptr_t communicator) {
  static const auto get_error = find_in_nccl<int(std::uintptr_t, int*)>("ncclCommGetAsyncError");
  static const auto describe = find_in_nccl<const char*(int)>("ncclGetErrorString");
  int error = kNcclSuccess;
  if (get_error != nullptr && get_error(communicator, &error) == kNcclSuccess &&
      error != kNcclSuccess && error != kNcclInProgress) {
    throw EngineError(cat("NCCL error: ", describe(error)));
  }
}

}  // namespace ucc_safe
