#include "src/profiler/recording.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <unordered_set>

#include "temper/core/text.hpp"

namespace temper::recording {
namespace {

template <class Clock>
int64_t nanoseconds_on() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

}  // namespace

int64_t now() {
  static const int64_t offset =
      nanoseconds_on<std::chrono::system_clock>() - nanoseconds_on<std::chrono::steady_clock>();
  return nanoseconds_on<std::chrono::steady_clock>() + offset;
}

std::string HostRange::label() const {
  if (kind == Kind::step) return fmt::format("ProfilerStep#{}", index);
  return index < 0 ? std::string(name) : fmt::format("{} {}", name, index);
}

void Recording::add_gpu_activity(GpuActivity activity) {
  gpu = std::move(activity);
  std::erase_if(gpu.calls, [&](const CudaCall& call) {
    if (call.range != 0) return call.range < 0 || call.range > std::ssize(ranges);
    return call.thread == thread || call.begin < begin || call.end > end;  // a library's own thread has no ranges
  });
  std::unordered_set<uint32_t> kept;
  for (const CudaCall& call : gpu.calls) kept.insert(call.correlation);
  std::erase_if(gpu.work, [&](const GpuWork& work) { return !kept.contains(work.correlation); });

  // A dependent launch lets a kernel begin before the last one ends, and viewers drop slices that partly overlap.
  // They hold times as doubles, which can be a nanosecond out.
  constexpr int64_t kGap = 2;
  std::map<uint32_t, int64_t> free_from;
  for (GpuWork& work : gpu.work) {
    work.begin = std::max(work.begin, free_from[work.stream]);
    work.end = std::max(work.end, work.begin);
    free_from[work.stream] = work.end + kGap;
  }
}

std::string Recording::dims_of(const HostRange& range) const {
  std::string dims = "[";
  for (int32_t i = 0; i < range.operands; ++i) {
    const Operand& operand = operands[range.first_operand + i];
    if (i > 0) dims += ", ";
    dims += operand.given ? fmt::format("[{}, {}]", operand.shape.rows, operand.shape.cols) : "[]";
  }
  return dims + "]";
}

std::string Recording::cut() const {
  std::string text = host_cut;
  const auto add = [&](const std::string& part) { text += (text.empty() ? "" : "; ") + part; };
  if (gpu.over_limit > 0) {
    add(fmt::format("{} GPU records did not fit in profiler.memory_limit", format_count(gpu.over_limit)));
  }
  if (gpu.dropped > 0) add(fmt::format("CUPTI dropped {} records", format_count(gpu.dropped)));
  return text;
}

}  // namespace temper::recording
