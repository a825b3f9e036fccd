#pragma once

#include <memory>
#include <vector>

#include "temper/device/backend.hpp"

namespace temper {

// Times the work on Stream::compute between marks, by the device's own clock.
class LapTimer {
 public:
  virtual ~LapTimer() = default;

  virtual void mark() = 0;  // does not wait
  // Waits for the last mark, and returns the time from each to the next. Later marks start anew.
  virtual std::vector<double> take_seconds() = 0;
};

std::unique_ptr<LapTimer> open_cuda_lap_timer(Backend& backend);

int64_t cuda_cache_bytes(const Backend& backend);  // of the L2

}  // namespace temper
