#include "cuda/elementwise.h"

#include <array>
#include <cstring>
#include <optional>
#include <string>

#include "cuda/kernel_name.h"
#include "model/memory.h"

namespace cudasim {
namespace {

// The layout of torch's OffsetCalculator. The first dimension is the innermost.
template <int Tensors>
struct Shape {
  static constexpr int kMostDimensions = 25;

  struct Size {
    std::uint32_t value;
    std::uint32_t for_fast_division[2];
  };

  int dimensions;
  Size sizes[kMostDimensions];
  std::uint32_t byte_strides[kMostDimensions][Tensors];
};

// The tensors of one launch, with the output first.
template <int Tensors>
struct Operands {
  using Elements = std::array<std::byte*, Tensors>;

  void for_each(const auto& body) const {
    for (std::uint32_t i = 0; i < count; ++i) {
      Elements elements = first;
      std::uint32_t rest = i;
      for (int dimension = 0; dimension < shape.dimensions; ++dimension) {
        const std::uint32_t size = shape.sizes[dimension].value;
        const std::size_t index = dimension + 1 == shape.dimensions ? rest : rest % size;
        rest = dimension + 1 == shape.dimensions ? 0 : rest / size;
        for (int tensor = 0; tensor < Tensors; ++tensor) {
          elements[tensor] += index * shape.byte_strides[dimension][tensor];
        }
      }
      body(elements);
    }
  }

  std::uint32_t count;
  Shape<Tensors> shape;
  Elements first;
  const void* functor;  // valid only during the launch
};

// Contiguous kernels take (count, functor, pointers), and strided ones (count, closure). Kernels
// that convert between types are not known.
template <int Tensors>
std::optional<Operands<Tensors>> operands_of(std::string_view name, void** arguments,
                                             std::size_t element_size) {
  using Pointers = typename Operands<Tensors>::Elements;
  struct Closure {
    Shape<Tensors> shape;
    Pointers pointers;
  };
  if (element_size == 0) {
    return std::nullopt;
  }
  Operands<Tensors> operands{};
  if (has(name, "vectorized_elementwise_kernel<") ||
      (has(name, "unrolled_elementwise_kernel<") && !has(name, "WithCast"))) {
    operands.shape.dimensions = 1;
    std::ranges::fill(operands.shape.byte_strides[0], element_size);
    operands.first = argument<Pointers>(arguments, 2);
    operands.functor = arguments[1];
  } else if (has(name, "::elementwise_kernel<") && has(name, "gpu_kernel_impl_nocast<")) {
    const auto* const closure = static_cast<const Closure*>(arguments[1]);
    operands.shape = closure->shape;
    operands.first = closure->pointers;
    // The functor is the closure's last member, and is aligned at most like an element.
    const std::size_t alignment = std::max(alignof(Closure), element_size);
    operands.functor = reinterpret_cast<const std::byte*>(closure) +
                       (sizeof(Closure) + alignment - 1) / alignment * alignment;
  } else {
    return std::nullopt;
  }
  operands.count = argument<int>(arguments, 0);
  for (std::byte*& pointer : operands.first) {
    if ((pointer = backing(pointer)) == nullptr) {
      return std::nullopt;
    }
  }
  return operands;
}

// fill_, zero_ and what is built on them. The functor is the value.
bool fill(std::string_view name, void** arguments, Stream& stream) {
  std::string type(between(name, "FillFunctor<", ">"));
  type += has(type, "<") ? ">" : "";
  const std::size_t size = size_of_type(type);
  const auto operands = operands_of<1>(name, arguments, size);
  if (operands) {
    stream.enqueue([=, value = std::string(static_cast<const char*>(operands->functor), size)] {
      operands->for_each([&](const auto& at) { std::memcpy(at[0], value.data(), size); });
    });
  }
  return operands.has_value();
}

// copy_ and contiguous() within one type, which the name's first lambda with a parameter takes.
bool copy(std::string_view name, void** arguments, Stream& stream) {
  std::string_view type;
  for (auto rest = name; type.empty() && has(rest, "{lambda(");) {
    type = between(rest, "{lambda(", ")");
    rest.remove_prefix(rest.find("{lambda(") + 1);
  }
  if (!has(name,
           has(type, "Float8_") ? "::float8_copy_kernel_cuda(" : "::direct_copy_kernel_cuda(")) {
    return false;
  }
  const std::size_t size = size_of_type(type);
  const auto operands = operands_of<2>(name, arguments, size);
  if (operands) {
    stream.enqueue(
        [=] { operands->for_each([&](const auto& at) { std::memmove(at[0], at[1], size); }); });
  }
  return operands.has_value();
}

// A real tensor times a number, which is also how torch divides floats by one.
bool scale(std::string_view name, void** arguments, Stream& stream) {
  const std::string_view type = between(name, "UnaryFunctor<", ",");
  if (!has(name, "::MulFunctor<") || type == "bool") {
    return false;
  }
  return with_real_type(type, [&]<typename T, typename Wide>(T, Wide) {
    struct Functor {
      char operation;
      Wide factor;
    };
    const auto operands = operands_of<2>(name, arguments, sizeof(T));
    if (operands) {
      stream.enqueue([=, factor = static_cast<const Functor*>(operands->functor)->factor] {
        operands->for_each([&](const auto& at) {
          *reinterpret_cast<T*>(at[0]) = T(Wide(*reinterpret_cast<T*>(at[1])) * factor);
        });
      });
    }
    return operands.has_value();
  });
}

}  // namespace

bool emulate_elementwise(std::string_view name, void** arguments, Stream& stream) {
  return fill(name, arguments, stream) || copy(name, arguments, stream) ||
         scale(name, arguments, stream);
}

}  // namespace cudasim
