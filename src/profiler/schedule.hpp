#pragma once

#include <cstdint>
#include <optional>

#include "temper/config/config.hpp"

namespace temper::recording {

// Steps count from 0. Those before `first` warm up, and those from `first` to just before `end` are recorded.
struct Window {
  int64_t first = 0;
  int64_t end = 0;
};

// PyTorch's schedule: cycles of wait, warm-up and active steps.
class Schedule {
 public:
  explicit Schedule(const Config::Profiler& settings) : enabled_(settings.enabled), steps_(settings.schedule) {}

  // The window that this step warms up for or lies in.
  std::optional<Window> window_at(int64_t step) const {
    if (is_over(step) || step % cycle() < steps_.wait) return std::nullopt;
    const int64_t end = (step / cycle() + 1) * cycle();
    return Window{end - steps_.active, end};
  }

  // A window asked for just before this step. The job is already warm, so one step is enough for the tracer.
  Window requested_at(int64_t step) const {
    const int64_t first = step + (steps_.warmup > 0 ? 1 : 0);
    return {first, first + steps_.active};
  }

  bool is_over(int64_t step) const { return !enabled_ || (steps_.repeat > 0 && step / cycle() >= steps_.repeat); }

 private:
  int64_t cycle() const { return steps_.wait + steps_.warmup + steps_.active; }

  bool enabled_;
  Config::Profiler::Schedule steps_;
};

}  // namespace temper::recording
