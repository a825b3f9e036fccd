#pragma once

#include <string>

#include "src/profiler/recording.hpp"

// Two views of self device time: that of the GPU work which a range itself launched, or where no GPU was traced, the
// host's time in the range outside its children.
namespace temper::recording {

// "step;backward;layer 7;mlp;down_proj;matmul 44", a line for each stack, in microseconds rounded up.
std::string folded_stacks(const Recording& recording);

// A table of the 25 names and shapes with the most time. A GPU run that was not traced has no rates.
std::string key_averages(const Recording& recording, bool gpu_run, bool with_flops);

}  // namespace temper::recording
