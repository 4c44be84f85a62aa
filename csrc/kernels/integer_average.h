// Avg of integers. No instruction set divides integer vectors, so one scalar loop serves them all.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/instruction_sets.h"

namespace ucc_safe::kernels {

__extension__ using Int128 = __int128;

// Holds the sum of 2^31 values of type T.
template <typename T>
using WideSum = std::conditional_t<sizeof(T) == 8, Int128, std::int64_t>;

template <typename In, typename Sum, typename Out>
void sum_and_divide(const Job& job, int divisor) {
  for (std::size_t at = 0; at < job.count; ++at) {
    Sum sum = 0;
    for (const std::byte* source : job.sources) {
      In value;
      std::memcpy(&value, source + at * sizeof value, sizeof value);
      sum += value;
    }
    const auto result = static_cast<Out>(sum / divisor);
    std::memcpy(job.out + at * sizeof result, &result, sizeof result);
  }
}

template <typename T>
void average_integers(const Job& job) {
  using Sum = WideSum<T>;
  switch (job.stage) {
    case Stage::Whole: return sum_and_divide<T, Sum, T>(job, job.reduction.divisor);
    case Stage::First: return sum_and_divide<T, Sum, Sum>(job, 1);
    case Stage::Middle: return sum_and_divide<Sum, Sum, Sum>(job, 1);
    case Stage::Last: return sum_and_divide<Sum, Sum, T>(job, job.reduction.divisor);
  }
}

}  // namespace ucc_safe::kernels
