#pragma once

#include "test/sim/kernel.hpp"

namespace temper::sim {

inline constexpr int kMaxBlockThreads = 1024;
inline constexpr int kMaxSharedBytes = 232448;  // of any chip

struct Grid {
  cudaLaunchConfig_t config;
  const void* kernel;
  KernelCaller call;
  void* const* arguments;
  bool skip_first_barrier;  // a planted fault
};

// Runs every thread of the grid, now.
void run_grid(const Grid& grid);

}  // namespace temper::sim
