#pragma once

#include "temper/device/backend.hpp"

namespace temper {

// The cores that this process may use: its affinity mask, capped by its cgroup's quota.
int available_cores();

DeviceTraits cpu_traits(int threads);

// Results do not depend on `threads`. memory_bytes is the machine's memory, capped by the cgroup's limit.
Backend open_cpu_backend(int threads);

}  // namespace temper
