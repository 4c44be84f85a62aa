// torch's elementwise kernels that are reproduced: fills, copies, and products with a number.
#pragma once

#include <string_view>

#include "model/stream.h"

namespace cudasim {

bool emulate_elementwise(std::string_view name, void** arguments, Stream& stream);

}  // namespace cudasim
