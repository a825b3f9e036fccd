#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#include "test/sim/sim.hpp"

// How the simulator tells CUPTI's stand-in what happens. All of this does nothing unless a trace is being recorded.
namespace temper::sim {

// By CUPTI's number for each: a library's launch is the driver's cuLaunchKernel, and the others are the runtime's.
enum class Call : uint16_t {
  get_last_error = 10,
  copy = 41,
  fill = 51,
  stream_wait = 131,
  event_wait = 137,
  device_wait = 165,
  library_launch = 307,
  launch = 430,
};

// Records a call that lasts as long as the object.
class TracedCall {
 public:
  explicit TracedCall(Call call);
  TracedCall(const TracedCall&) = delete;
  TracedCall& operator=(const TracedCall&) = delete;
  ~TracedCall();

  uint32_t correlation() const { return correlation_; }

 private:
  Call call_;
  uint32_t correlation_ = 0;  // 0 while nothing is recorded
  uint64_t start_ = 0;
};

using Work = std::function<void()>;

// Each records the call that queues `work`, and returns work that also records its own run.
Work traced_kernel(const cudaLaunchConfig_t& config, const void* kernel, Work work);
Work traced_library_kernel(cudaStream_t stream, const char* name, Work work);
Work traced_copy(cudaStream_t stream, size_t bytes, cudaMemcpyKind direction, bool pageable, Work work);
Work traced_fill(cudaStream_t stream, size_t bytes, Work work);

// For a library's stand-in: queues work that traces show as a kernel of this name, a literal.
inline void enqueue(cudaStream_t stream, const char* name, Work work) {
  enqueue(stream, traced_library_kernel(stream, name, std::move(work)));
}

}  // namespace temper::sim
