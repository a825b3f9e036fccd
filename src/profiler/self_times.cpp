#include "src/profiler/self_times.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "temper/core/numeric.hpp"

namespace temper::recording {
namespace {

constexpr size_t kTableRows = 25;

// Nanoseconds, for each range.
struct SelfTimes {
  bool on_gpu = false;
  std::vector<int64_t> host;
  std::vector<int64_t> device;
};

SelfTimes self_times(const Recording& recording) {
  const size_t count = recording.ranges.size();
  SelfTimes times{false, std::vector<int64_t>(count), std::vector<int64_t>(count)};
  for (size_t place = 0; place < count; ++place) {
    const HostRange& range = recording.ranges[place];
    times.host[place] += range.end - range.begin;
    if (range.parent >= 0) times.host[range.parent] -= range.end - range.begin;
  }
  for (const GpuWork& work : recording.gpu.work) {
    if (work.range == 0 || work.end == work.begin) continue;
    times.device[work.range - 1] += work.end - work.begin;
    times.on_gpu = true;
  }
  if (!times.on_gpu) times.device = times.host;
  return times;
}

// Steps and passes are alike, so they are summed.
std::string stack_of(const Recording& recording, int64_t place) {
  std::vector<std::string> frames;
  for (; place >= 0; place = recording.ranges[place].parent) {
    const HostRange& range = recording.ranges[place];
    if (range.name != "pass") frames.push_back(range.kind == HostRange::Kind::step ? "step" : range.label());
  }
  return fmt::format("{}", fmt::join(frames.rbegin(), frames.rend(), ";"));
}

std::string time_text(double nanoseconds) {
  if (nanoseconds >= 1e9) return fmt::format("{:.3f} s", nanoseconds / 1e9);
  return nanoseconds >= 1e6 ? fmt::format("{:.3f} ms", nanoseconds / 1e6) : fmt::format("{:.3f} us", nanoseconds / 1e3);
}

// "1.25 T", or "-" for none.
std::string amount_text(double amount) {
  if (amount <= 0) return "-";
  constexpr std::array kPrefixes{"", " k", " M", " G", " T", " P"};
  size_t prefix = 0;
  for (; amount >= 1000 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1000;
  return fmt::format("{:.2f}{}", amount, kPrefixes[prefix]);
}

struct Average {
  std::string name;
  std::string shapes;
  int64_t calls = 0;
  double host = 0;
  double device = 0;
  Cost cost;
};

// The most device time first.
std::vector<Average> averages_of(const Recording& recording, const SelfTimes& times) {
  std::map<std::pair<std::string_view, std::string>, Average> groups;
  for (size_t place = 0; place < recording.ranges.size(); ++place) {
    const HostRange& range = recording.ranges[place];
    const std::string shapes = range.operands > 0 ? recording.dims_of(range) : "";
    Average& group = groups.try_emplace({range.name, shapes}, Average{std::string(range.name), shapes}).first->second;
    ++group.calls;
    group.host += static_cast<double>(times.host[place]);
    group.device += static_cast<double>(times.device[place]);
    if (times.device[place] == 0) continue;  // its kernels were dropped, and its cost would inflate the rates
    group.cost.flops += range.cost.flops;
    group.cost.bytes += range.cost.bytes;
  }
  std::vector<Average> averages;
  for (auto& [key, group] : groups) {
    if (group.device > 0) averages.push_back(std::move(group));
  }
  std::ranges::stable_sort(averages, std::greater(), &Average::device);
  return averages;
}

}  // namespace

std::string folded_stacks(const Recording& recording) {
  const SelfTimes times = self_times(recording);
  std::map<std::string, int64_t> stacks;
  for (int64_t place = 0; place < std::ssize(recording.ranges); ++place) {
    if (times.device[place] > 0) stacks[stack_of(recording, place)] += times.device[place];
  }
  std::string text;
  for (const auto& [stack, time] : stacks) text += fmt::format("{} {}\n", stack, ceil_div(time, 1000));
  return text;
}

std::string key_averages(const Recording& recording, bool gpu_run, bool with_flops) {
  const SelfTimes times = self_times(recording);
  const std::vector<Average> averages = averages_of(recording, times);
  double total = 0;
  for (const Average& average : averages) total += average.device;

  const bool only_launches = gpu_run && !times.on_gpu;
  const auto rate = [&](double amount, double time) { return amount_text(only_launches ? 0 : amount / time * 1e9); };

  std::string text;
  // Its cells are those of the heading below.
  const auto add_line = [&](const std::array<std::string, 10>& cells) {
    text += fmt::format("{:<24}{:>14}{:>14}{:>14}", cells[0], cells[1], cells[2], cells[3]);
    if (times.on_gpu) text += fmt::format("{:>14}", cells[4]);
    text += fmt::format("{:>12}{:>11}{:>11}", cells[5], cells[6], cells[7]);
    if (with_flops) text += fmt::format("{:>13}", cells[8]);
    text += recording.operands.empty() || cells[9].empty() ? "\n" : fmt::format("  {}\n", cells[9]);
  };
  const std::string device = times.on_gpu ? "CUDA" : "CPU";
  add_line({"Name", "Self " + device + " %", "Self " + device, device + " time avg", "Self CPU", "# of Calls", "FLOP/s",
            "Bytes/s", "Total FLOPs", "Input Shapes"});
  text += std::string(text.size() - 1, '-') + '\n';
  for (const Average& row : std::span(averages).first(std::min(kTableRows, averages.size()))) {
    add_line({row.name, fmt::format("{:.2f}%", 100 * row.device / total), time_text(row.device),
              time_text(row.device / static_cast<double>(row.calls)), time_text(row.host), std::to_string(row.calls),
              rate(row.cost.flops, row.device), rate(row.cost.bytes, row.device), amount_text(row.cost.flops),
              row.shapes});
  }
  text += fmt::format("\nSelf {} time total: {}\n", device, time_text(total));
  if (only_launches) text += "The GPU was not traced, so these are the times that the host took to queue its work.\n";
  if (const std::string cut = recording.cut(); !cut.empty()) text += fmt::format("Incomplete: {}\n", cut);
  return text;
}

}  // namespace temper::recording
