#include "tensors/labels.h"

#include <ATen/record_function.h>

#include "common/hash.h"

namespace ucc_safe {
namespace {

// Another thread may end a scope, as for a future, so its own thread only drops it later.
struct Scope {
  std::string label;
  std::atomic<bool> has_ended{false};
};

struct ScopeContext final : at::ObserverContext {
  std::shared_ptr<Scope> scope = std::make_shared<Scope>();
};

std::vector<std::shared_ptr<Scope>>& open_scopes() {
  thread_local std::vector<std::shared_ptr<Scope>> scopes;
  std::erase_if(scopes, [](const auto& scope) { return scope->has_ended.load(); });
  return scopes;
}

std::unique_ptr<at::ObserverContext> begin_scope(const at::RecordFunction& record) {
  if (record.isAsync()) {  // a backend's Work, which encloses nothing
    return nullptr;
  }
  auto context = std::make_unique<ScopeContext>();
  context->scope->label = record.name();
  open_scopes().push_back(context->scope);
  return context;
}

void end_scope(const at::RecordFunction& /*record*/, at::ObserverContext* context) {
  if (context != nullptr) {
    static_cast<ScopeContext*>(context)->scope->has_ended = true;
  }
}

}  // namespace

void follow_labels() {
  at::addGlobalCallback(
      at::RecordFunctionCallback(begin_scope, end_scope).scopes({at::RecordScope::USER_SCOPE}));
}

void read_label(CallOrigin& origin) {
  for (const auto& scope : open_scopes()) {
    const std::string_view label = scope->label;
    if (label.starts_with("ucc_safe:")) {
      continue;
    }
    origin.label.clear();
    origin.label << label;
    // A program's own labels may differ between ranks. FSDP's end in the name of the layer.
    origin.layer = label.starts_with("FSDP::") || origin.is_internal() ? checksum(label) | 1 : 0;
  }
}

}  // namespace ucc_safe
