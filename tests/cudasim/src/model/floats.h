// The 16-bit floats. CUDA's headers for them need parts of the toolkit that torch's wheels lack.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace cudasim {

// Both round to the nearest value, and a tie to the even one.
class BFloat16 {
 public:
  BFloat16() = default;

  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16); }

 private:
  std::uint16_t bits_;
};

class Half {
 public:
  Half() = default;

  explicit Half(float value) : bits_(std::signbit(value) ? kSign : 0) {
    const float size = std::abs(value);
    if (!(size < 65536)) {
      bits_ |= std::isnan(value) ? kNan : kInfinity;
      return;
    }
    // Subnormals share the least exponent. A mantissa that rounds up carries into the exponent.
    const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
    bits_ |= ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
  }

  explicit operator float() const {
    const int bits = bits_ & ~kSign;
    const int scale = std::max(bits >> 10, 1) - 1;
    const float size = bits < kInfinity    ? std::ldexp(float(bits - (scale << 10)), scale - 24)
                       : bits == kInfinity ? INFINITY
                                           : NAN;
    return (bits_ & kSign) != 0 ? -size : size;
  }

 private:
  static constexpr int kSign = 0x8000;
  static constexpr int kInfinity = 0x7C00;
  static constexpr int kNan = 0x7FFF;

  std::uint16_t bits_;
};

}  // namespace cudasim
