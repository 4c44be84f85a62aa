// Redirects the calls that one shared library makes to another.
#pragma once

#include <string_view>

namespace ucc_safe {

// Makes the loaded libraries whose file names start with `library` call `function` in place of the
// `symbol` that they import. Returns whether any of them imports it.
bool redirect_import(std::string_view library, std::string_view symbol, void* function);

template <typename Function>
bool redirect_import(std::string_view library, std::string_view symbol, Function* function) {
  return redirect_import(library, symbol, reinterpret_cast<void*>(function));
}

}  // namespace ucc_safe
