#pragma once

#include <cstdint>

namespace ucc_safe {

enum class Operator : std::uint8_t { Sum, Avg, Product, Min, Max, And, Or, Xor, PremulSum };

}  // namespace ucc_safe
