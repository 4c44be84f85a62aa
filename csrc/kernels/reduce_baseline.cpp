#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#define UCC_SAFE_TARGET
#include "kernels/loops.h"

namespace ucc_safe::kernels {
namespace {

#if defined(__aarch64__)

struct Baseline {
  static constexpr std::size_t kVectorBytes = 16;

  UCC_SAFE_INLINE static Vector<float, 4> from_float16(Vector<std::uint16_t, 4> halves) {
    return bits_as<Vector<float, 4>>(vcvt_f32_f16(bits_as<float16x4_t>(halves)));
  }
  UCC_SAFE_INLINE static Vector<std::uint16_t, 4> to_float16(Vector<float, 4> floats) {
    return bits_as<Vector<std::uint16_t, 4>>(vcvt_f16_f32(bits_as<float32x4_t>(floats)));
  }
  UCC_SAFE_INLINE static float from_float16(Vector<std::uint16_t, 1> half) {
    return from_float16(Vector<std::uint16_t, 4>{half[0]})[0];
  }
  UCC_SAFE_INLINE static Vector<std::uint16_t, 1> to_float16(float single) {
    return Vector<std::uint16_t, 1>{to_float16(Vector<float, 4>{single})[0]};
  }
};

#else

// Converts float16 in software. Subnormals are converted by adding or subtracting 0.5, because the
// ulp of 0.5 in float32 equals theirs, 2^-24.
struct Baseline {
  static constexpr std::size_t kVectorBytes = 16;
  static constexpr std::uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr std::uint32_t kOneHalf = 0x3f000000;

  template <typename Halves, std::size_t Lanes = sizeof(Halves) / 2>
  UCC_SAFE_INLINE static Vector<float, Lanes> from_float16(Halves halves) {
    using Words = Vector<std::uint32_t, Lanes>;
    using Floats = Vector<float, Lanes>;
    const auto words = __builtin_convertvector(halves, Words);
    const Words magnitude = words & 0x7fff;
    const auto subnormal = bits_as<Words>(bits_as<Floats>(magnitude | kOneHalf) - 0.5F);
    Words result = (magnitude << 13) + kBiasGap;
    result = magnitude < 0x0400 ? subnormal : result;
    result = magnitude >= 0x7c00 ? result | 0x7f800000 : result;
    return bits_as<Floats>(result | ((words & 0x8000) << 16));
  }

  template <typename Floats, std::size_t Lanes = sizeof(Floats) / 4>
  UCC_SAFE_INLINE static Vector<std::uint16_t, Lanes> to_float16(Floats floats) {
    using Words = Vector<std::uint32_t, Lanes>;
    const auto words = bits_as<Words>(floats);
    const Words bits = words & 0x7fffffff;
    const auto magnitude = bits_as<Floats>(bits);
    Words result = (bits - kBiasGap + 0xfff + ((bits >> 13) & 1)) >> 13;
    result = magnitude < 0x1p-14F ? bits_as<Words>(magnitude + 0.5F) - kOneHalf : result;
    result = magnitude >= 0x1p16F ? Words{} + 0x7c00 : result;
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
    result = magnitude != magnitude ? Words{} + 0x7e00 : result;
    result |= (words >> 16) & 0x8000;
    return __builtin_convertvector(result, Vector<std::uint16_t, Lanes>);
  }
};

#endif

}  // namespace

void reduce_baseline(const Job& job) { reduce_with<Baseline>(job); }

}  // namespace ucc_safe::kernels
