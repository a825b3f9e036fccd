#pragma once

#include <cuda_runtime_api.h>

#include "temper/cuda/backend.hpp"

namespace temper::cuda {

// What an op needs to know of the open device.
struct CudaContext {
  cudaStream_t stream = nullptr;  // Stream::compute
  int sm_version = 0;             // 90 for an H100
  int sm_count = 0;
  int max_shared_bytes = 0;  // for one block, static and dynamic together
  CudaOptions options;
};

}  // namespace temper::cuda
