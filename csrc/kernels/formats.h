// Loads and stores each scalar type as the vectors that it is reduced in.
//
// This file and loops.h are compiled once per instruction set, by a source file that first defines
// UCC_SAFE_TARGET as that set's function attribute. Only functions with the attribute may use the
// set. They all have internal linkage, so the linker cannot substitute one into baseline code.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#define UCC_SAFE_INLINE UCC_SAFE_TARGET [[gnu::always_inline]] inline

namespace ucc_safe::kernels {
namespace {  // NOLINT(cert-dcl59-cpp,google-build-namespaces): see above

template <typename T, std::size_t Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};

// GCC would keep a vector of one float on the stack.
template <std::floating_point T>
struct VectorOf<T, 1> {
  using Type = T;
};

template <typename T, std::size_t Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

// Not std::bit_cast, which would take the vector by the baseline's calling convention.
template <typename To, typename From>
UCC_SAFE_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename V>
UCC_SAFE_INLINE V read(const std::byte* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
UCC_SAFE_INLINE void write(std::byte* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// NaN bit patterns depend on the processor and on the compiler's order of operands, so all NaNs are
// replaced by the same one.
template <typename T, std::size_t Lanes>
UCC_SAFE_INLINE Vector<T, Lanes> with_canonical_nans(Vector<T, Lanes> value) {
  if constexpr (std::is_floating_point_v<T>) {
    constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
    return value != value ? kNan : value;
  } else {
    return value;
  }
}

// A format stores elements of kSize bytes, and reduces them as type Number.
template <typename T>
struct Plain {
  using Number = T;
  static constexpr std::size_t kSize = sizeof(T);

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static Vector<T, Lanes> load(const std::byte* from) {
    return read<Vector<T, Lanes>>(from);
  }

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static void store(std::byte* to, Vector<T, Lanes> value) {
    write(to, with_canonical_nans<T, Lanes>(value));
  }
};

// Any byte but zero is true.
struct Bool : Plain<std::uint8_t> {
  template <std::size_t Lanes>
  UCC_SAFE_INLINE static Vector<Number, Lanes> load(const std::byte* from) {
    using Bytes = Vector<Number, Lanes>;
    return bits_as<Bytes>(read<Bytes>(from) != 0) & 1;
  }
};

// `Cpu` provides the conversions, for a whole vector and for one lane.
template <typename Cpu>
struct Float16 {
  using Number = float;
  static constexpr std::size_t kSize = 2;

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static Vector<float, Lanes> load(const std::byte* from) {
    return Cpu::from_float16(read<Vector<std::uint16_t, Lanes>>(from));
  }

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static void store(std::byte* to, Vector<float, Lanes> value) {
    write(to, Cpu::to_float16(with_canonical_nans<float, Lanes>(value)));
  }
};

// Rounded with integer arithmetic, as x86's own conversion flushes subnormals to zero.
struct BFloat16 {
  using Number = float;
  static constexpr std::size_t kSize = 2;

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static Vector<float, Lanes> load(const std::byte* from) {
    const auto halves = read<Vector<std::uint16_t, Lanes>>(from);
    const auto words = __builtin_convertvector(halves, Vector<std::uint32_t, Lanes>);
    return bits_as<Vector<float, Lanes>>(words << 16);
  }

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static void store(std::byte* to, Vector<float, Lanes> value) {
    auto words = bits_as<Vector<std::uint32_t, Lanes>>(with_canonical_nans<float, Lanes>(value));
    words += 0x7fff + ((words >> 16) & 1);
    write(to, __builtin_convertvector(words >> 16, Vector<std::uint16_t, Lanes>));
  }

  // Load and store for two vectors that hold the even and the odd elements. No data crosses lanes
  // and both are rounded at once, which about halves the work.
  template <std::size_t Lanes>
  UCC_SAFE_INLINE static void load_alternating(const std::byte* from, Vector<float, Lanes>& even,
                                               Vector<float, Lanes>& odd) {
    const auto pairs = read<Vector<std::uint32_t, Lanes>>(from);
    even = bits_as<Vector<float, Lanes>>(pairs << 16);
    odd = bits_as<Vector<float, Lanes>>(pairs & 0xffff0000);
  }

  template <std::size_t Lanes>
  UCC_SAFE_INLINE static void store_alternating(std::byte* to, Vector<float, Lanes> even,
                                                Vector<float, Lanes> odd) {
    using Words = Vector<std::uint32_t, Lanes>;
    using Halves = Vector<std::uint16_t, 2 * Lanes>;
    using Signed = Vector<std::int16_t, 2 * Lanes>;
    const auto low = bits_as<Words>(even);
    const auto high = bits_as<Words>(odd);
    const auto kept = bits_as<Halves>((low >> 16) | (high & 0xffff0000));
    const auto dropped = bits_as<Halves>((low & 0xffff) | (high << 16));
    const Halves rounded = (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
    // A NaN from bfloat16 or from arithmetic can be recognized by its upper 16 bits alone.
    write(to, bits_as<Signed>(kept & 0x7fff) > 0x7f80 ? Halves{} + 0x7fc0 : rounded);
  }
};

}  // namespace
}  // namespace ucc_safe::kernels
