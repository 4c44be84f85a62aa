#include "kernels/reduce.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "kernels/float_mode.h"
#include "kernels/instruction_sets.h"
#include "kernels/integer_average.h"

namespace ucc_safe::kernels {
namespace {

void check(const Job& job) {
  const auto [scalar, op, divisor] = job.reduction;
  if (!supports(scalar, op)) {
    throw std::invalid_argument("reduce: this operator does not take this scalar type");
  }
  if (job.sources.empty()) {
    throw std::invalid_argument("reduce: no sources");
  }
  if (op == Operator::Avg && divisor < 1) {
    throw std::invalid_argument("reduce: the divisor of an average must be positive");
  }
  if (op == Operator::PremulSum && reads_scalars(job.stage) &&
      job.factors.size() != job.sources.size()) {
    throw std::invalid_argument("reduce: a premultiplied sum needs one factor per source");
  }
}

void average(const Job& job) {
  switch (job.reduction.scalar) {
    case Scalar::Int8: return average_integers<std::int8_t>(job);
    case Scalar::UInt8: return average_integers<std::uint8_t>(job);
    case Scalar::Int16: return average_integers<std::int16_t>(job);
    case Scalar::UInt16: return average_integers<std::uint16_t>(job);
    case Scalar::Int32: return average_integers<std::int32_t>(job);
    case Scalar::UInt32: return average_integers<std::uint32_t>(job);
    case Scalar::Int64: return average_integers<std::int64_t>(job);
    default: return average_integers<std::uint64_t>(job);
  }
}

#if defined(__x86_64__)
// Older Clang's __builtin_cpu_supports does not know f16c.
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

const InstructionSet& fastest_instruction_set() {
  static const InstructionSet& fastest = available_instruction_sets().front();
  return fastest;
}

}  // namespace

bool is_float(Scalar scalar) {
  return scalar == Scalar::Float16 || scalar == Scalar::BFloat16 || scalar == Scalar::Float32 ||
         scalar == Scalar::Float64;
}

bool supports(Scalar scalar, Operator op) {
  switch (op) {
    case Operator::And:
    case Operator::Or:
    case Operator::Xor: return !is_float(scalar);
    case Operator::PremulSum: return is_float(scalar);
    case Operator::Avg: return scalar != Scalar::Bool;
    default: return true;
  }
}

std::size_t scalar_size(Scalar scalar) {
  switch (scalar) {
    case Scalar::Bool:
    case Scalar::Int8:
    case Scalar::UInt8: return 1;
    case Scalar::Int16:
    case Scalar::UInt16:
    case Scalar::Float16:
    case Scalar::BFloat16: return 2;
    case Scalar::Int32:
    case Scalar::UInt32:
    case Scalar::Float32: return 4;
    case Scalar::Int64:
    case Scalar::UInt64:
    case Scalar::Float64: return 8;
  }
  throw std::invalid_argument("scalar_size: no such scalar type");
}

std::size_t partial_size(const Reduction& reduction) {
  const std::size_t size = scalar_size(reduction.scalar);
  if (is_float(reduction.scalar)) {
    return size == 2 ? sizeof(float) : size;
  }
  if (reduction.op == Operator::Avg) {
    return size == 8 ? sizeof(WideSum<std::int64_t>) : sizeof(WideSum<std::int32_t>);
  }
  return size;
}

std::span<const InstructionSet> available_instruction_sets() {
#if defined(__x86_64__)
  static constexpr InstructionSet kSets[] = {{"avx512_bf16", reduce_avx512_bf16},
                                             {"avx512", reduce_avx512},
                                             {"avx2", reduce_avx2},
                                             {"sse2", reduce_baseline}};
  // These builtins also check that the OS saves the wide registers.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !has_f16c()) {
    return std::span(kSets).last(1);
  }
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return std::span(kSets).last(2);
  }
  if (!__builtin_cpu_supports("avx512bf16")) {
    return std::span(kSets).last(3);
  }
#elif defined(__aarch64__)
  static constexpr InstructionSet kSets[] = {{"neon", reduce_baseline}};
#else
  static constexpr InstructionSet kSets[] = {{"generic", reduce_baseline}};
#endif
  return kSets;
}

void reduce_with(const InstructionSet& instruction_set, const Job& job) {
  check(job);
  if (is_float(job.reduction.scalar)) {
    const DefaultFloatMode mode;
    instruction_set.reduce(job);
  } else if (job.reduction.op == Operator::Avg) {
    average(job);
  } else {
    instruction_set.reduce(job);
  }
}

void reduce(const Reduction& reduction, Stage stage, std::span<const std::byte* const> sources,
            std::span<const double> factors, std::byte* out, std::size_t count) {
  reduce_with(fastest_instruction_set(), {reduction, stage, sources, factors, out, count});
}

std::string_view instruction_set() { return fastest_instruction_set().name; }

}  // namespace ucc_safe::kernels
