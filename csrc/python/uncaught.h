// Sees the exception that ends the program, whatever hooks the program has installed.
#pragma once

#include <pybind11/pybind11.h>

namespace ucc_safe::python {

// Call it once, with the GIL. `report` gets the exception, and what it raises is dropped.
void on_uncaught_exception(pybind11::function report);

}  // namespace ucc_safe::python
