#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ucc_safe::kernels {

// Makes this thread round to nearest and keep subnormals, for one scope. torch.set_flush_denormal
// is per thread, so results would otherwise depend on which thread ran the call.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(get()) {
    if ((saved_ & kModeBits) != 0) {
      set(saved_ & ~kModeBits);
    }
  }
  ~DefaultFloatMode() {
    if ((saved_ & kModeBits) != 0) {
      set(saved_);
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
  static constexpr std::uint64_t kModeBits = 0;  // torch leaves the mode alone on other CPUs
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t saved_;
};

}  // namespace ucc_safe::kernels
