// Checks every scalar type, operator and stage, on every instruction set that this processor has,
// bit for bit against a reference that works on one element at a time.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/instruction_sets.h"
#include "kernels/reduce.h"

namespace {

using namespace ucc_safe::kernels;
using ucc_safe::Operator;
using Bytes = std::vector<std::byte>;
__extension__ using Int128 = __int128;

std::mt19937_64 random_bits(20240229);
int checks = 0;
int failures = 0;

void expect(bool holds, const std::string& what) {
  ++checks;
  if (!holds && ++failures <= 20) {
    std::fprintf(stderr, "failed: %s\n", what.c_str());
  }
}

template <typename T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[random_bits() % choices.size()];
}

// A model gives the type in memory (Stored), the type it is reduced as (Number), and test values.
template <typename T>
struct Integer {
  using Stored = T;
  using Number = Int128;
  static Number widen(T value) { return value; }
  static T narrow(Number value) { return static_cast<T>(value); }
  static T sample() {
    using Limits = std::numeric_limits<T>;
    const auto any = static_cast<T>(random_bits());
    return pick<T>({any, any, any, Limits::min(), Limits::max(), 0, 1, static_cast<T>(-1)});
  }
};

struct Boolean {
  using Stored = std::uint8_t;
  using Number = Int128;
  static Number widen(Stored value) { return value != 0 ? 1 : 0; }
  static Stored narrow(Number value) { return value != 0 ? 1 : 0; }
  static Stored sample() { return pick<Stored>({0, 0, 0, 1, 1, 2, 255}); }
};

template <typename T, typename Bits>
struct Float {
  using Stored = T;
  using Number = T;
  using Limits = std::numeric_limits<T>;
  static T widen(T value) { return value; }
  static T narrow(T value) { return std::isnan(value) ? Limits::quiet_NaN() : value; }
  static T sample() {
    const T any = std::bit_cast<T>(static_cast<Bits>(random_bits()));
    const T edge = pick<T>({0, 1, Limits::epsilon() / 2, Limits::denorm_min(), Limits::min(),
                            Limits::max(), Limits::infinity(), Limits::signaling_NaN(), any});
    const T ordinary = std::uniform_real_distribution<T>(0.5, 2)(random_bits);
    return std::copysign(random_bits() % 4 == 0 ? edge : ordinary, any);
  }
};

// Converts by value, with none of the kernels' bit tricks.
template <int MantissaBits>
struct Half {
  using Stored = std::uint16_t;
  using Number = float;
  static constexpr int kUnit = 1 << MantissaBits;
  static constexpr int kInfinity = 0x8000 - kUnit;
  static constexpr int kBias = kInfinity / kUnit / 2;

  static float widen(Stored bits) {
    const int magnitude = bits & 0x7fff;
    const int exponent = magnitude / kUnit;
    const int mantissa = magnitude % kUnit + (exponent > 0 ? kUnit : 0);
    const float value = magnitude > kInfinity ? NAN
                        : magnitude == kInfinity
                            ? INFINITY
                            : std::ldexp(static_cast<float>(mantissa),
                                         std::max(exponent, 1) - kBias - MantissaBits);
    return bits == magnitude ? value : -value;
  }

  static Stored narrow(float value) {
    if (std::isnan(value)) {
      return kInfinity + kUnit / 2;
    }
    const double magnitude = std::min<double>(std::abs(value), std::ldexp(1.0, kBias + 1));
    const int exponent = std::max(std::ilogb(magnitude), 1 - kBias);
    const auto mantissa = std::lrint(std::ldexp(magnitude, MantissaBits - exponent));
    const auto bits = (exponent + kBias - 1) * kUnit + mantissa;
    return static_cast<Stored>(std::signbit(value) ? bits + 0x8000 : bits);
  }

  // Mostly between 1 and 2, where half of all sums are rounding ties.
  static Stored sample() {
    const auto any = static_cast<int>(random_bits() & 0xffff);
    const int edge = pick({0, 1, any % kUnit, kUnit, kInfinity - 1, kInfinity, kInfinity + 1, any});
    const int ordinary = kBias * kUnit + any % kUnit;
    return static_cast<Stored>((random_bits() % 4 == 0 ? edge : ordinary) | (any & 0x8000));
  }
};

template <typename Number>
Number combine(Operator op, Number total, Number next) {
  if constexpr (std::is_floating_point_v<Number>) {
    if (std::isnan(total) || std::isnan(next)) {
      return NAN;
    }
    if (op == Operator::Product) {
      return total * next;
    }
  } else {
    switch (op) {
      case Operator::Product:
        return static_cast<std::uint64_t>(total) * static_cast<std::uint64_t>(next);
      case Operator::And: return total & next;
      case Operator::Or: return total | next;
      case Operator::Xor: return total ^ next;
      default: break;
    }
  }
  switch (op) {
    case Operator::Min: return std::min(total, next);
    case Operator::Max: return std::max(total, next);
    default: return total + next;
  }
}

// A randomly aligned buffer, with guard bytes on both sides to catch out-of-bounds writes.
class Buffer {
 public:
  explicit Buffer(std::size_t size)
      : size_(size), start_(kGuard + random_bits() % 64), bytes_(start_ + size + kGuard, kFill) {}

  std::byte* data() { return bytes_.data() + start_; }
  Bytes contents() { return {data(), data() + size_}; }
  bool guards_intact() {
    const auto filled = [](std::byte byte) { return byte == kFill; };
    return std::all_of(bytes_.data(), data(), filled) &&
           std::all_of(data() + size_, data() + size_ + kGuard, filled);
  }

 private:
  static constexpr std::size_t kGuard = 256;
  static constexpr std::byte kFill{0xa5};
  std::size_t size_;
  std::size_t start_;
  Bytes bytes_;
};

// Checks one reduction out of place, in place and in two stages.
template <typename Model>
class Case {
 public:
  using Stored = typename Model::Stored;
  using Number = typename Model::Number;

  Case(Scalar scalar, Operator op, std::vector<std::vector<Stored>> values)
      : reduction_{scalar, op, static_cast<int>(values.size())},
        values_(std::move(values)),
        count_(values_[0].size()) {
    for (std::size_t source = 0; source < values_.size(); ++source) {
      factors_.push_back(pick({1.0, 0.5, -3.0, 0.1, 1e-3}));
    }
  }

  void check() {
    const std::size_t sources = values_.size();
    const std::size_t split = (sources + 1) / 2;
    const Bytes whole = expected(sources);
    const Bytes staged = expected(split);
    for (const InstructionSet& set : available_instruction_sets()) {
      const std::string name = std::string(set.name) + ", scalar " +
                               std::to_string(static_cast<int>(reduction_.scalar)) + ", operator " +
                               std::to_string(static_cast<int>(reduction_.op)) + ", " +
                               std::to_string(sources) + " sources of " + std::to_string(count_);
      expect(run_whole(set, sources) == whole, name);
      expect(run_whole(set, random_bits() % sources) == whole, name + ", in place");
      expect(run_staged(set, split) == staged, name + ", in two stages");
    }
  }

 private:
  Number total(std::size_t first, std::size_t end, std::size_t at) const {
    Number result{};
    for (std::size_t source = first; source < end; ++source) {
      Number next = Model::widen(values_[source][at]);
      if (reduction_.op == Operator::PremulSum) {
        next *= static_cast<Number>(factors_[source]);
      }
      result = source == first ? next : combine(reduction_.op, result, next);
    }
    return result;
  }

  // Reduces the sources before `split` and the rest separately, then combines the two results.
  Bytes expected(std::size_t split) const {
    Bytes bytes(count_ * sizeof(Stored));
    for (std::size_t at = 0; at < count_; ++at) {
      Number result = total(0, split, at);
      if (split < values_.size()) {
        result = combine(reduction_.op, result, total(split, values_.size(), at));
      }
      if (reduction_.op == Operator::Avg) {
        result /= static_cast<Number>(reduction_.divisor);
      }
      const Stored stored = Model::narrow(result);
      std::memcpy(&bytes[at * sizeof stored], &stored, sizeof stored);
    }
    return bytes;
  }

  std::vector<Buffer> inputs() const {
    std::vector<Buffer> buffers;
    for (const auto& values : values_) {
      const auto bytes = std::as_bytes(std::span(values));
      std::ranges::copy(bytes, buffers.emplace_back(bytes.size()).data());
    }
    return buffers;
  }

  void run(const InstructionSet& set, Stage stage, std::span<Buffer> from,
           std::span<const double> factors, Buffer& out) const {
    std::vector<const std::byte*> sources;
    for (Buffer& buffer : from) {
      sources.push_back(buffer.data());
    }
    reduce_with(set, {reduction_, stage, sources, factors, out.data(), count_});
    expect(out.guards_intact(), "nothing is written outside the output");
  }

  // Writes over source `out`, or to a buffer of its own if there is no such source.
  Bytes run_whole(const InstructionSet& set, std::size_t out) const {
    std::vector<Buffer> buffers = inputs();
    buffers.emplace_back(count_ * scalar_size(reduction_.scalar));
    run(set, Stage::Whole, std::span(buffers).first(values_.size()), factors_, buffers[out]);
    return buffers[out].contents();
  }

  Bytes run_staged(const InstructionSet& set, std::size_t split) const {
    std::vector<Buffer> buffers = inputs();
    std::vector<Buffer> partials;
    for (std::size_t first = 0; first < buffers.size(); first += split) {
      const std::size_t size = std::min(split, buffers.size() - first);
      run(set, Stage::First, std::span(buffers).subspan(first, size),
          std::span(factors_).subspan(first, size),
          partials.emplace_back(count_ * partial_size(reduction_)));
    }
    // Folding all but the last partial result in place keeps the order.
    if (partials.size() > 2) {
      run(set, Stage::Middle, std::span(partials).first(partials.size() - 1), {},
          partials[partials.size() - 2]);
    }
    Buffer out(count_ * scalar_size(reduction_.scalar));
    run(set, Stage::Last, std::span(partials).last(std::min<std::size_t>(partials.size(), 2)), {}, out);
    return out.contents();
  }

  Reduction reduction_;
  std::vector<std::vector<Stored>> values_;
  std::vector<double> factors_;
  std::size_t count_;
};

template <typename Model>
auto samples(std::size_t sources, std::size_t count) {
  std::vector values(sources, std::vector<typename Model::Stored>(count));
  for (auto& source : values) {
    std::ranges::generate(source, Model::sample);
  }
  return values;
}

template <typename Model>
void check_every_operator(Scalar scalar) {
  for (const Operator op :
       {Operator::Sum, Operator::Avg, Operator::Product, Operator::Min, Operator::Max,
        Operator::And, Operator::Or, Operator::Xor, Operator::PremulSum}) {
    if (!supports(scalar, op)) {
      continue;
    }
    for (const std::size_t sources : {1, 2, 3, 8, 11}) {
      for (const std::size_t count : {0, 1, 2, 15, 64, 255, 256, 1367}) {
        Case<Model>(scalar, op, samples<Model>(sources, count)).check();
      }
    }
    Case<Model>(scalar, op, samples<Model>(1000, 83)).check();
  }
}

template <typename Model>
void check_every_half_value(Scalar scalar) {
  for (const Operator op : {Operator::Sum, Operator::Avg, Operator::Product}) {
    for (const std::size_t sources : {1, 2, 3}) {
      auto values = samples<Model>(sources, 1 << 16);
      std::ranges::generate(values[0], [bits = std::uint16_t{0}]() mutable { return bits++; });
      Case<Model>(scalar, op, std::move(values)).check();
    }
  }
}

template <typename T>
T reduced(const Reduction& reduction, const std::vector<T>& values) {
  std::vector<const std::byte*> sources;
  for (const T& value : values) {
    sources.push_back(reinterpret_cast<const std::byte*>(&value));
  }
  T result{};
  reduce(reduction, Stage::Whole, sources, {}, reinterpret_cast<std::byte*>(&result), 1);
  return result;
}

void check_known_answers() {
  using Bits = std::uint16_t;
  expect(reduced<Bits>({Scalar::BFloat16}, {0x4380, 0x3f80}) == 0x4380, "256 + 1 ties down");
  expect(reduced<Bits>({Scalar::BFloat16}, {0x4381, 0x3f80}) == 0x4382, "258 + 1 ties up");
  expect(reduced<Bits>({Scalar::BFloat16}, {0x4380, 0x3f80, 0x3f80}) == 0x4381, "rounds once");
  expect(reduced<Bits>({Scalar::Float16}, {0x7bff, 0x4c00}) == 0x7c00, "65504 + 16 overflows");
  expect(reduced<Bits>({Scalar::Float16, Operator::Avg, 2}, {0x7bff, 0x7bff}) == 0x7bff,
         "an average of halves does not overflow");
  expect(reduced<std::int8_t>({Scalar::Int8, Operator::Avg, 2}, {-128, -127}) == -127,
         "an average of integers is truncated");
}

void check_float_mode() {
  std::fesetround(FE_UPWARD);
  expect(reduced<float>({}, {1, 0x1p-30F}) == 1, "the caller's rounding mode is ignored");
  volatile float tiny = 0x1p-30F;
  expect(1 + tiny > 1, "the caller's rounding mode is restored");
  std::fesetround(FE_TONEAREST);
}

void check_refusals() {
  const auto refused = [](const Reduction& reduction, const std::vector<std::uint32_t>& values) {
    try {
      reduced(reduction, values);
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  };
  expect(refused({Scalar::Float32, Operator::Xor}, {1}), "xor of floats is refused");
  expect(refused({Scalar::Bool, Operator::Avg}, {1}), "an average of bools is refused");
  expect(refused({Scalar::Int32, Operator::Avg, 0}, {1}), "a divisor of zero is refused");
  expect(refused({Scalar::Float32, Operator::PremulSum}, {1}), "missing factors are refused");
  expect(refused({}, {}), "no sources are refused");
}

}  // namespace

int main() {
  check_every_operator<Boolean>(Scalar::Bool);
  check_every_operator<Integer<std::int8_t>>(Scalar::Int8);
  check_every_operator<Integer<std::uint8_t>>(Scalar::UInt8);
  check_every_operator<Integer<std::int16_t>>(Scalar::Int16);
  check_every_operator<Integer<std::uint16_t>>(Scalar::UInt16);
  check_every_operator<Integer<std::int32_t>>(Scalar::Int32);
  check_every_operator<Integer<std::uint32_t>>(Scalar::UInt32);
  check_every_operator<Integer<std::int64_t>>(Scalar::Int64);
  check_every_operator<Integer<std::uint64_t>>(Scalar::UInt64);
  check_every_operator<Half<10>>(Scalar::Float16);
  check_every_operator<Half<7>>(Scalar::BFloat16);
  check_every_operator<Float<float, std::uint32_t>>(Scalar::Float32);
  check_every_operator<Float<double, std::uint64_t>>(Scalar::Float64);
  check_every_half_value<Half<10>>(Scalar::Float16);
  check_every_half_value<Half<7>>(Scalar::BFloat16);
  check_known_answers();
  check_float_mode();
  check_refusals();

  for (const InstructionSet& set : available_instruction_sets()) {
    std::printf("%s ", std::string(set.name).c_str());
  }
  std::printf("kernels: %d of %d checks failed\n", failures, checks);
  return failures == 0 ? 0 : 1;
}
