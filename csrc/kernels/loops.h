// The vector loop of every reduction. Compiled once per instruction set: see formats.h.
#pragma once

#include <array>
#include <bit>

#include "kernels/formats.h"
#include "kernels/instruction_sets.h"

namespace ucc_safe::kernels {
namespace {  // NOLINT(cert-dcl59-cpp,google-build-namespaces): see formats.h

template <Operator Op, typename V>
UCC_SAFE_INLINE V combine(V total, V next) {
  if constexpr (Op == Operator::Product) {
    return total * next;
  } else if constexpr (Op == Operator::Min) {
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
    return next != next ? next : (next < total ? next : total);
  } else if constexpr (Op == Operator::Max) {
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
    return next != next ? next : (next > total ? next : total);
  } else if constexpr (Op == Operator::And) {
    return total & next;
  } else if constexpr (Op == Operator::Or) {
    return total | next;
  } else if constexpr (Op == Operator::Xor) {
    return total ^ next;
  } else {
    return total + next;
  }
}

// Reduces sources of format `In` to format `Out`. Each step reads a few vectors from every source,
// accumulates in registers and writes once, so `out` may be one of the sources.
template <typename Cpu, Operator Op, typename In, typename Out = In>
class ReduceLoop {
 public:
  UCC_SAFE_TARGET [[gnu::noinline]] static void run(const Job& job) {
    // Local copies, because the compiler must assume that writes to `out` alias `job`.
    const ReduceLoop loop(job);
    const auto sources = job.sources;
    const std::size_t count = job.count;
    constexpr std::size_t kStep = kLanes * kVectors;

    std::size_t at = 0;
    if (count >= kStep && sources.size() == 2) {
      const std::array pair{sources[0], sources[1]};
      for (; count - at >= kStep; at += kStep) {
        loop.step<kLanes, kVectors>(pair, at);
      }
    }
    for (; count - at >= kStep; at += kStep) {
      loop.step<kLanes, kVectors>(sources, at);
    }
    for (; count - at >= kLanes; at += kLanes) {
      loop.step<kLanes, 1>(sources, at);
    }
    for (; at < count; ++at) {
      loop.step<1, 1>(sources, at);
    }
  }

 private:
  using Number = typename In::Number;
  static constexpr std::size_t kLanes = Cpu::kVectorBytes / sizeof(Number);
  static constexpr std::size_t kVectors = 4;

  template <std::size_t Vectors>
  static constexpr bool kAlternating =
      std::is_base_of_v<BFloat16, In> && std::is_same_v<In, Out> && Vectors % 2 == 0;

  explicit ReduceLoop(const Job& job)
      : factors_(job.factors.data()), out_(job.out), divisor_(job.reduction.divisor) {}

  template <std::size_t Lanes, std::size_t Vectors, typename Sources>
  UCC_SAFE_INLINE void step(const Sources& sources, std::size_t at) const {
    Vector<Number, Lanes> totals[Vectors];
    load<Lanes>(sources, 0, at, totals);
    for (std::size_t source = 1; source < sources.size(); ++source) {
      Vector<Number, Lanes> next[Vectors];
      load<Lanes>(sources, source, at, next);
      for (std::size_t i = 0; i < Vectors; ++i) {
        totals[i] = combine<Op>(totals[i], next[i]);
      }
    }
    store<Lanes>(at, totals);
  }

  template <std::size_t Lanes, std::size_t Vectors, typename Sources>
  UCC_SAFE_INLINE void load(const Sources& sources, std::size_t source, std::size_t at,
                            Vector<Number, Lanes> (&values)[Vectors]) const {
    const std::byte* from = sources[source] + at * In::kSize;
    for (std::size_t i = 0; i < Vectors; ++i, from += Lanes * In::kSize) {
      if constexpr (!kAlternating<Vectors>) {
        values[i] = In::template load<Lanes>(from);
      } else if (i % 2 == 0) {
        In::template load_alternating<Lanes>(from, values[i], values[i + 1]);
      }
      if constexpr (Op == Operator::PremulSum) {
        values[i] *= static_cast<Number>(factors_[source]);
      }
    }
  }

  template <std::size_t Lanes, std::size_t Vectors>
  UCC_SAFE_INLINE void store(std::size_t at, Vector<Number, Lanes> (&totals)[Vectors]) const {
    if constexpr (Op == Operator::Avg) {
      // Multiplying is faster, and gives the same bits when the reciprocal is exact.
      const bool exact = std::has_single_bit(static_cast<unsigned>(divisor_));
      const auto divisor = static_cast<Number>(divisor_);
      for (auto& total : totals) {
        total = exact ? total * (1 / divisor) : total / divisor;
      }
    }
    std::byte* to = out_ + at * Out::kSize;
    for (std::size_t i = 0; i < Vectors; ++i, to += Lanes * Out::kSize) {
      if constexpr (!kAlternating<Vectors>) {
        Out::template store<Lanes>(to, totals[i]);
      } else if (i % 2 == 0) {
        Out::template store_alternating<Lanes>(to, totals[i], totals[i + 1]);
      }
    }
  }

  const double* factors_;
  std::byte* out_;
  int divisor_;
};

template <typename Cpu>
void reduce_bools(const Job& job) {
  switch (job.reduction.op) {
    case Operator::Product:
    case Operator::Min:
    case Operator::And: return ReduceLoop<Cpu, Operator::And, Bool>::run(job);
    case Operator::Xor: return ReduceLoop<Cpu, Operator::Xor, Bool>::run(job);
    default: return ReduceLoop<Cpu, Operator::Or, Bool>::run(job);
  }
}

// Avg is not here: see integer_average.h.
template <typename Cpu, typename T>
void reduce_integers(const Job& job) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (job.reduction.op) {
    case Operator::Product: return ReduceLoop<Cpu, Operator::Product, Wrapping>::run(job);
    case Operator::Min: return ReduceLoop<Cpu, Operator::Min, Plain<T>>::run(job);
    case Operator::Max: return ReduceLoop<Cpu, Operator::Max, Plain<T>>::run(job);
    case Operator::And: return ReduceLoop<Cpu, Operator::And, Wrapping>::run(job);
    case Operator::Or: return ReduceLoop<Cpu, Operator::Or, Wrapping>::run(job);
    case Operator::Xor: return ReduceLoop<Cpu, Operator::Xor, Wrapping>::run(job);
    default: return ReduceLoop<Cpu, Operator::Sum, Wrapping>::run(job);
  }
}

template <typename Cpu, typename In, typename Out>
void reduce_floats_as(const Job& job) {
  const Operator op = job.reduction.op;
  if (op == Operator::Avg && writes_scalars(job.stage)) {
    return ReduceLoop<Cpu, Operator::Avg, In, Out>::run(job);
  }
  if (op == Operator::PremulSum && reads_scalars(job.stage)) {
    return ReduceLoop<Cpu, Operator::PremulSum, In, Out>::run(job);
  }
  switch (op) {
    case Operator::Product: return ReduceLoop<Cpu, Operator::Product, In, Out>::run(job);
    case Operator::Min: return ReduceLoop<Cpu, Operator::Min, In, Out>::run(job);
    case Operator::Max: return ReduceLoop<Cpu, Operator::Max, In, Out>::run(job);
    default: return ReduceLoop<Cpu, Operator::Sum, In, Out>::run(job);
  }
}

template <typename Cpu, typename Format>
void reduce_floats(const Job& job) {
  using Partial = Plain<typename Format::Number>;
  switch (job.stage) {
    case Stage::Whole: return reduce_floats_as<Cpu, Format, Format>(job);
    case Stage::First: return reduce_floats_as<Cpu, Format, Partial>(job);
    case Stage::Middle: return reduce_floats_as<Cpu, Partial, Partial>(job);
    case Stage::Last: return reduce_floats_as<Cpu, Partial, Format>(job);
  }
}

// `Cpu` provides kVectorBytes, from_float16 and to_float16.
template <typename Cpu>
void reduce_with(const Job& job) {
  switch (job.reduction.scalar) {
    case Scalar::Bool: return reduce_bools<Cpu>(job);
    case Scalar::Int8: return reduce_integers<Cpu, std::int8_t>(job);
    case Scalar::UInt8: return reduce_integers<Cpu, std::uint8_t>(job);
    case Scalar::Int16: return reduce_integers<Cpu, std::int16_t>(job);
    case Scalar::UInt16: return reduce_integers<Cpu, std::uint16_t>(job);
    case Scalar::Int32: return reduce_integers<Cpu, std::int32_t>(job);
    case Scalar::UInt32: return reduce_integers<Cpu, std::uint32_t>(job);
    case Scalar::Int64: return reduce_integers<Cpu, std::int64_t>(job);
    case Scalar::UInt64: return reduce_integers<Cpu, std::uint64_t>(job);
    case Scalar::Float16: return reduce_floats<Cpu, Float16<Cpu>>(job);
    case Scalar::BFloat16: return reduce_floats<Cpu, BFloat16>(job);
    case Scalar::Float32: return reduce_floats<Cpu, Plain<float>>(job);
    case Scalar::Float64: return reduce_floats<Cpu, Plain<double>>(job);
  }
}

}  // namespace
}  // namespace ucc_safe::kernels
