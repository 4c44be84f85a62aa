#if defined(__x86_64__)

#include <immintrin.h>

#define UCC_SAFE_TARGET [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c")]]
#include "kernels/loops.h"

namespace ucc_safe::kernels {
namespace {

struct Avx512 {
  static constexpr std::size_t kVectorBytes = 64;
  // With the unmasked intrinsics, GCC 12 falsely warns of an uninitialised value.
  static constexpr __mmask16 kAllLanes = 0xffff;

  UCC_SAFE_INLINE static Vector<float, 16> from_float16(Vector<std::uint16_t, 16> halves) {
    return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(halves));
  }
  UCC_SAFE_INLINE static Vector<std::uint16_t, 16> to_float16(Vector<float, 16> floats) {
    return bits_as<Vector<std::uint16_t, 16>>(
        _mm512_maskz_cvtps_ph(kAllLanes, floats, _MM_FROUND_TO_NEAREST_INT));
  }
  UCC_SAFE_INLINE static float from_float16(Vector<std::uint16_t, 1> half) {
    return _cvtsh_ss(half[0]);
  }
  UCC_SAFE_INLINE static Vector<std::uint16_t, 1> to_float16(float single) {
    return Vector<std::uint16_t, 1>{_cvtss_sh(single, _MM_FROUND_TO_NEAREST_INT)};
  }
};

}  // namespace

void reduce_avx512(const Job& job) { reduce_with<Avx512>(job); }

}  // namespace ucc_safe::kernels

#endif
