#pragma once

#include <cstdint>
#include <optional>

#include "temper/core/file.hpp"

namespace temper::cpu {

// The tightest limits set by this process's control groups and those above them.
struct CgroupLimits {
  std::optional<int64_t> cores;  // a quota, rounded up
  std::optional<int64_t> memory_bytes;
};

// Reads versions 1 and 2. `root` holds proc and sys.
CgroupLimits read_cgroup_limits(const fs::path& root = "/");

}  // namespace temper::cpu
