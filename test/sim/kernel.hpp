#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

// What shim.hpp builds CUDA's language on.
namespace temper::sim {

// The CUDA thread that is running.
struct Running {
  uint3 thread{};
  uint3 block{};
  dim3 block_size;
  dim3 grid_size;
  int lane = 0;
  const void* kernel = nullptr;  // null between kernels
};
extern Running running;

// Where a barrier is written.
struct Site {
  Site(const char* in_file = __builtin_FILE(), int at_line = __builtin_LINE())  // NOLINT(google-explicit-constructor)
      : file(in_file), line(at_line) {}

  const char* file;
  int line;
};

void wait_for_block(Site site);

// Waits for the lanes in `mask`, then gives what each of the 32 posted: all ones from a lane that took no part.
// The values last until the caller next waits. Every warp-wide instruction is made of this.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, Site site);

void* dynamic_shared_memory();

// Calls a kernel, which only it knows the type of, as the running thread.
using KernelCaller = void (*)(const void* kernel, void* const* arguments);

cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* kernel, KernelCaller call,
                         std::initializer_list<std::span<const std::byte>> arguments);

}  // namespace temper::sim
