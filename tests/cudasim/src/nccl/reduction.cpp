#include "nccl/reduction.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "model/floats.h"

namespace cudasim::nccl {
namespace {

// Calls `body` with a value of the stored type and one of the type to compute in.
void with_type(ncclDataType_t type, const auto& body) {
  switch (type) {
    case ncclInt8: return body(std::int8_t{}, std::int64_t{});
    case ncclUint8: return body(std::uint8_t{}, std::uint64_t{});
    case ncclInt32: return body(std::int32_t{}, std::int64_t{});
    case ncclUint32: return body(std::uint32_t{}, std::uint64_t{});
    case ncclInt64: return body(std::int64_t{}, __int128{});
    case ncclUint64: return body(std::uint64_t{}, std::uint64_t{});
    case ncclFloat16: return body(Half{}, float{});
    case ncclBfloat16: return body(BFloat16{}, float{});
    case ncclFloat32: return body(float{}, float{});
    case ncclFloat64: return body(double{}, double{});
    default: return;
  }
}

template <typename Number>
Number combine(ncclRedOp_t op, Number a, Number b) {
  switch (op) {
    case ncclProd: return a * b;
    case ncclMax: return std::max(a, b);
    case ncclMin: return std::min(a, b);
    default: return a + b;
  }
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  std::size_t size = 1;  // of the float8 types
  with_type(type, [&](auto stored, auto) { size = sizeof stored; });
  return size;
}

bool can_reduce(ncclDataType_t type) { return type <= ncclBfloat16; }

Bytes contribution(const Reduction& reduction, ncclDataType_t type,
                   std::span<const std::byte> input) {
  Bytes bytes(input.begin(), input.end());
  if (reduction.scaled) {
    with_type(type, [&]<typename T, typename Wide>(T factor, Wide) {
      const std::byte* const on_device = reduction.factor_on_device;
      std::memcpy(static_cast<void*>(&factor), on_device ? on_device : reduction.factor.data(),
                  sizeof factor);
      for (T& value : std::span(reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T))) {
        value = T(Wide(value) * Wide(factor));
      }
    });
  }
  return bytes;
}

void reduce(ncclRedOp_t op, ncclDataType_t type, const std::vector<Bytes>& contributions,
            std::byte* output) {
  with_type(type, [&]<typename T, typename Wide>(T, Wide) {
    const auto of = [&](std::size_t rank) {
      return reinterpret_cast<const T*>(contributions[rank].data());
    };
    for (std::size_t i = 0; i < contributions[0].size() / sizeof(T); ++i) {
      T value = of(0)[i];
      for (std::size_t rank = 1; rank < contributions.size(); ++rank) {
        value = T(combine(op, Wide(value), Wide(of(rank)[i])));
      }
      reinterpret_cast<T*>(output)[i] =
          op == ncclAvg ? T(Wide(value) / Wide(contributions.size())) : value;
    }
  });
}

}  // namespace cudasim::nccl
