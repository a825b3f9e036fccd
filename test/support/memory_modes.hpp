#pragma once

#include "temper/device/backend.hpp"

namespace temper::testing {

// Checks that no way of recomputing or offloading activations changes a bit of any tensor's gradient,
// for full training, LoRA with dropout and QLoRA without, over two passes of different lengths.
void check_gradients_in_every_memory_mode(Backend& backend, DType dtype);

}  // namespace temper::testing
