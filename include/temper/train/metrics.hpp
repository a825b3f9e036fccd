#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "temper/core/log.hpp"
#include "temper/train/engine.hpp"

namespace temper {

// Follows a run: writes metrics.jsonl, shows progress and memory, and reports steps that were not applied.
// It is the only thing in the loop that waits for the device, and only at a step that is logged.
// Every rank has one, and only rank 0's writes.
class Metrics {
 public:
  Metrics(const fs::path& file, const Config& config, int64_t steps, Engine& engine);

  // After the engine has queued the step. Step and epoch count from 0.
  void record(int64_t step, int64_t epoch, const Batch& batch, double learning_rate);

  // Prints how the run went. A run that never applied a step is a RunError.
  void finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Step {
    int64_t number;  // from 1
    int64_t epoch;   // from 1
    double learning_rate;
    int64_t tokens;
    int64_t target_count;
    int64_t passes;
    double loss = 0;
    double gradient_norm = 0;
  };

  Step collect();
  void log_step(const Step& step);
  void log_memory(int64_t number) const;

  std::optional<File> file_;
  const Config& config_;
  int64_t steps_;
  Engine& engine_;
  log::ProgressBar bar_{"train"};
  std::vector<Step> uncollected_;

  // Since the last line.
  Clock::time_point line_time_ = Clock::now();
  int64_t line_tokens_ = 0;
  double flops_ = 0;

  // Over the run.
  Clock::time_point start_time_ = line_time_;
  int64_t tokens_ = 0;
  double first_loss_ = 0;
  double last_loss_ = 0;
  int64_t skipped_ = 0;
  int64_t skipped_in_a_row_ = 0;
};

}  // namespace temper
