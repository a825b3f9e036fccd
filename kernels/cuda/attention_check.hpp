#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <string>

// Compares attention's fast paths with the portable kernel at start-up, and waits. A difference is a LibraryError.
namespace temper::cuda {

class CudnnAttention;

// Why cuDNN, though right otherwise, is not to serve some calls. Each is kept for the first such call, since most runs
// have none.
struct CudnnFaults {
  std::optional<std::string> gaps;  // between the rows of out or dout
  std::optional<std::string> window;
};

void check_flash(cudaStream_t stream);
CudnnFaults check_cudnn(CudnnAttention& library, cudaStream_t stream);

}  // namespace temper::cuda
