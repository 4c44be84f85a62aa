#if defined(__x86_64__)

#include <immintrin.h>

#define UCC_SAFE_TARGET [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]]
#include "kernels/loops.h"

namespace ucc_safe::kernels {
namespace {

struct Avx512 {
  static constexpr std::size_t kVectorBytes = 64;
};

// Rounds in hardware, except for NaNs and subnormals, which it treats differently from BFloat16.
struct NativeBFloat16 : BFloat16 {
  template <std::size_t Lanes>
  UCC_SAFE_INLINE static void store_alternating(std::byte* to, Vector<float, Lanes> even,
                                                Vector<float, Lanes> odd) {
    constexpr int kNanOrSubnormal = 0xa1;
    if (_kortestz_mask16_u8(_mm512_fpclass_ps_mask(even, kNanOrSubnormal),
                            _mm512_fpclass_ps_mask(odd, kNanOrSubnormal)) == 0) [[unlikely]] {
      return BFloat16::store_alternating<Lanes>(to, even, odd);
    }
    constexpr Vector<std::uint16_t, 32> kInterleave = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                       21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                       11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto evens_then_odds = bits_as<__m512i>(_mm512_cvtne2ps_pbh(odd, even));
    write(to, _mm512_permutexvar_epi16(bits_as<__m512i>(kInterleave), evens_then_odds));
  }
};

}  // namespace

void reduce_avx512_bf16(const Job& job) {
  if (job.reduction.scalar == Scalar::BFloat16 && job.stage == Stage::Whole) {
    reduce_floats_as<Avx512, NativeBFloat16, NativeBFloat16>(job);
  } else {
    reduce_avx512(job);
  }
}

}  // namespace ucc_safe::kernels

#endif
