#pragma once

#include <vector>

#include "kernels.h"

namespace gemlet {

// The kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace gemlet
