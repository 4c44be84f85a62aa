#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ucc_safe::kernels {

// While it lives, this thread rounds to nearest and keeps subnormals. torch.set_flush_denormal
// changes one thread only, so without this the bits would depend on which thread ran the call.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : callers_(get()) {
    if ((callers_ & kModeBits) != 0) {
      set(callers_ & ~kModeBits);
    }
  }
  ~DefaultFloatMode() {
    if ((callers_ & kModeBits) != 0) {
      set(callers_);
    }
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kModeBits = 0xe040;  // MXCSR: FTZ, rounding, DAZ
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kModeBits = 0x5c00000;  // FPCR: AHP, FZ, rounding
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr std::uint64_t kModeBits = 0;  // torch changes the mode nowhere else
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t callers_;
};

}  // namespace ucc_safe::kernels
