// What Python can ask about the state of a group.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace ucc_safe::python {

// Text that came from another process need not be UTF-8.
pybind11::object text(const std::string& bytes);

void bind_status(pybind11::module_& module);

}  // namespace ucc_safe::python
