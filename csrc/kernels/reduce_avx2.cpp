#if defined(__x86_64__)

#include <immintrin.h>

#define UCC_SAFE_TARGET [[gnu::target("avx2,f16c")]]
#include "kernels/loops.h"

namespace ucc_safe::kernels {
namespace {

struct Avx2 {
  static constexpr std::size_t kVectorBytes = 32;

  UCC_SAFE_INLINE static Vector<float, 8> from_float16(Vector<std::uint16_t, 8> halves) {
    return _mm256_cvtph_ps(bits_as<__m128i>(halves));
  }
  UCC_SAFE_INLINE static Vector<std::uint16_t, 8> to_float16(Vector<float, 8> floats) {
    return bits_as<Vector<std::uint16_t, 8>>(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
  UCC_SAFE_INLINE static float from_float16(Vector<std::uint16_t, 1> half) {
    return _cvtsh_ss(half[0]);
  }
  UCC_SAFE_INLINE static Vector<std::uint16_t, 1> to_float16(float single) {
    return Vector<std::uint16_t, 1>{_cvtss_sh(single, _MM_FROUND_TO_NEAREST_INT)};
  }
};

}  // namespace

void reduce_avx2(const Job& job) { reduce_with<Avx2>(job); }

}  // namespace ucc_safe::kernels

#endif
