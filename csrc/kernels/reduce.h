// The reduction kernels that all CPU engines use. Stateless and thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "common/operator.h"

namespace ucc_safe::kernels {

// Complex numbers are reduced as pairs of their real type.
enum class Scalar : std::uint8_t {
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

// A reduction runs in one stage, or in several with unrounded partial results between them.
enum class Stage : std::uint8_t {
  Whole,   // scalars to scalars
  First,   // scalars to partials
  Middle,  // partials to partials
  Last,    // partials to scalars
};

constexpr bool reads_scalars(Stage stage) { return stage == Stage::Whole || stage == Stage::First; }
constexpr bool writes_scalars(Stage stage) { return stage == Stage::Whole || stage == Stage::Last; }

struct Reduction {
  Scalar scalar = Scalar::Float32;
  Operator op = Operator::Sum;
  int divisor = 1;  // for Avg: the total number of ranks
};

bool is_float(Scalar scalar);

// Bitwise operators take integers and bool; PremulSum takes floats; Avg takes anything but bool.
bool supports(Scalar scalar, Operator op);

std::size_t scalar_size(Scalar scalar);
std::size_t partial_size(const Reduction& reduction);

// Reduces one or more `sources` of `count` elements each into `out`, from first to last.
//
// Half types accumulate in float32 and round once, to nearest even. Avg divides the sum; for
// integers that sum cannot overflow and the quotient is truncated. Other integer arithmetic wraps.
// Min and Max propagate NaN. On bool, Sum and Max are "or", Product and Min are "and".
//
// `factors` holds one multiplier per source, for PremulSum in the Whole and First stages. In the
// Whole and Middle stages `out` may equal any source. No pointer needs to be aligned. The bits of
// the result depend neither on alignment, nor on an element's position, nor on the instruction set.
void reduce(const Reduction& reduction, Stage stage, std::span<const std::byte* const> sources,
            std::span<const double> factors, std::byte* out, std::size_t count);

// The instruction set chosen for this processor, such as "avx2".
std::string_view instruction_set();

}  // namespace ucc_safe::kernels
