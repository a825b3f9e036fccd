// mk/version.mk defines the TEMPER_ macros. Every commit compiles this again, so it reads few headers.
#include "src/cli/version.hpp"

#include <cstdio>

#ifdef TEMPER_CUDA_ARCHS
#include <cuda_runtime_api.h>
#include <cudnn_setup.h>
#ifndef TEMPER_WHY_NO_CUDNN
#include <cudnn_frontend_version.h>
#include <cudnn_version.h>
#endif
#endif

namespace temper::cli {

void print_version() {
  std::puts("Temper " TEMPER_COMMIT);
  std::puts("CPU    " TEMPER_CPU_SETS);
#ifndef TEMPER_CUDA_ARCHS
  std::puts("CUDA   not built in");
#else
  std::printf("CUDA   %d.%d, for " TEMPER_CUDA_ARCHS "\n", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
#ifdef TEMPER_WHY_NO_CUDNN
  std::printf("cuDNN  not built in: %s\n", TEMPER_WHY_NO_CUDNN);
#else
  std::printf("cuDNN  built in, with the headers of %d.%d.%d and frontend %d.%d.%d\n", CUDNN_MAJOR, CUDNN_MINOR,
              CUDNN_PATCHLEVEL, CUDNN_FRONTEND_MAJOR_VERSION, CUDNN_FRONTEND_MINOR_VERSION,
              CUDNN_FRONTEND_PATCH_VERSION);
#endif
#if __has_include(<cupti_activity.h>)
  std::puts("CUPTI  built in");
#else
  std::puts("CUPTI  not built in: the toolkit lacked its headers");
#endif
#endif
}

}  // namespace temper::cli
