#include "kernels/cpu/cgroup.hpp"

#include <fstream>
#include <string>

#include "temper/core/numeric.hpp"

namespace temper::cpu {
namespace {

// Number `index` of a file. Nothing if the file is missing or says that there is no limit, as "max" or -1.
std::optional<int64_t> read_limit(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file && number > 0 ? std::optional(number) : std::nullopt;
}

void tighten(std::optional<int64_t>& limit, std::optional<int64_t> other) {
  if (other && (!limit || *other < *limit)) limit = other;
}

void tighten_by_group(CgroupLimits& limits, const fs::path& group) {
  const auto add_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period) tighten(limits.cores, ceil_div(*quota, *period));
  };
  add_quota(read_limit(group / "cpu.max"), read_limit(group / "cpu.max", 1));
  add_quota(read_limit(group / "cpu.cfs_quota_us"), read_limit(group / "cpu.cfs_period_us"));
  tighten(limits.memory_bytes, read_limit(group / "memory.max"));
  tighten(limits.memory_bytes, read_limit(group / "memory.limit_in_bytes"));
}

}  // namespace

CgroupLimits read_cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Lines are "id:controllers:path". Version 2 names no controllers. In a container the path may not be there, and
  // the top of the mount is then the container's own group.
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(memberships, id, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, path)) {
    fs::path group = root / "sys/fs/cgroup" / controllers;
    tighten_by_group(limits, group);
    for (const fs::path& name : fs::path(path).relative_path()) tighten_by_group(limits, group /= name);
  }
  return limits;
}

}  // namespace temper::cpu
