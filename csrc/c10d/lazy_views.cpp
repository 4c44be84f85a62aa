#include "c10d/lazy_views.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "c10d/backend.h"

namespace ucc_safe {
namespace {

std::optional<c10::DeviceType> device_type_of(const c10::IValue& argument) {
  if (argument.isList() && !argument.toListRef().empty()) {
    return device_type_of(argument.toListRef()[0]);
  }
  return argument.isTensor() ? std::optional(argument.toTensor().device().type()) : std::nullopt;
}

bool goes_to_us(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::DeviceType> device_type;
  for (const c10::IValue& argument : arguments) {
    device_type = device_type ? device_type : device_type_of(argument);
    if (device_type && argument.isCustomClass()) {  // the group follows the tensors
      const auto backend = argument.toCustomClass<c10d::ProcessGroup>()->getBackend(*device_type);
      return dynamic_cast<Backend*>(backend.get()) != nullptr;
    }
  }
  return false;
}

class ViewKernel final : public c10::OperatorKernel {
 public:
  ViewKernel(const c10::OperatorHandle& op, c10::DispatchKey key)
      : below_(c10::DispatchKeySet::FULL_AFTER, key),
        original_(op.getComputedKernelForDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (goes_to_us(torch::jit::last(*stack, op.schema().arguments().size()))) {
      op.redispatchBoxed(keys & below_, stack);
    } else {
      original_.callBoxed(op, keys, stack);
    }
  }

 private:
  const c10::DispatchKeySet below_;
  const c10::SafeKernelFunction original_;
};

}  // namespace

void pass_lazy_views_through() {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto library = std::make_shared<torch::Library>(torch::Library::IMPL, "c10d", std::nullopt,
                                                        __FILE__, __LINE__);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    for (const auto key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
      if (op && !op->hasKernelForDispatchKey(key)) {
        auto kernel =
            torch::CppFunction::makeFromBoxedFunctor(std::make_unique<ViewKernel>(*op, key));
        library->impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
      }
    }
  }
  leak(library);
}

}  // namespace ucc_safe
