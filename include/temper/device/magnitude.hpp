#pragma once

#include <cstdint>

#include "temper/core/numeric.hpp"

namespace temper {

// The bits of |x|. As integers they are in the order of the magnitudes, with NaN above infinity. So their maximum
// keeps a NaN, which fmaxf() would drop.
TEMPER_HOST_DEVICE inline uint32_t magnitude_bits(float x) { return float_bits(x) & 0x7fffffffU; }

}  // namespace temper
