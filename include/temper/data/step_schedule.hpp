#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "temper/config/config.hpp"
#include "temper/data/dataset.hpp"

namespace temper {

// Which examples each optimizer step takes: a function of the config and the data set's size alone.
// Steps and epochs count from 0 here, and from 1 wherever a user sees them.
class StepSchedule {
 public:
  StepSchedule(const Config& config, const Dataset& dataset, int64_t max_seq_len, int data_ranks);

  int64_t steps() const { return steps_; }
  int64_t examples_per_step() const { return batch_; }  // or rows, with dataset.packed
  int64_t epoch_of(int64_t step) const { return step / steps_per_epoch_; }

  // Valid until the next call.
  std::span<const int64_t> examples(int64_t step);

 private:
  int64_t batch_;
  int64_t steps_per_epoch_;
  int64_t steps_;
  bool shuffle_;
  int64_t seed_;
  int64_t ordered_epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace temper
