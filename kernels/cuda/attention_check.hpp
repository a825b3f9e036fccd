#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <string>

#include "kernels/cuda/attention_cudnn.hpp"

// Compares attention's fast paths with the portable kernel at start-up, and waits. A difference is a LibraryError.
namespace temper::cuda {

void check_flash(cudaStream_t stream);
void check_cudnn(CudnnAttention& library, cudaStream_t stream);

// A window is yet another graph. Its fault is kept for the first call that has one, since most models never do.
std::optional<std::string> window_fault_of(CudnnAttention& library, cudaStream_t stream);

}  // namespace temper::cuda
