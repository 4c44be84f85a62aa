// The builds of the vector kernels, one per instruction set. Private to kernels/ and its test.
#pragma once

#include "kernels/reduce.h"

namespace ucc_safe::kernels {

// The arguments of one reduce().
struct Job {
  Reduction reduction;
  Stage stage;
  std::span<const std::byte* const> sources;
  std::span<const double> factors;
  std::byte* out;
  std::size_t count;
};

struct InstructionSet {
  std::string_view name;
  void (*reduce)(const Job&);
};

// The sets that this processor supports, fastest first.
std::span<const InstructionSet> available_instruction_sets();

// reduce() on a given instruction set.
void reduce_with(const InstructionSet& instruction_set, const Job& job);

void reduce_baseline(const Job& job);
#if defined(__x86_64__)
void reduce_avx2(const Job& job);
void reduce_avx512(const Job& job);
void reduce_avx512_bf16(const Job& job);
#endif

}  // namespace ucc_safe::kernels
