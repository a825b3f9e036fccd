// A libcuda.so.1 for tests. It lets cuDNN believe that it loaded the kernels it compiled, and can run nothing.
#include <cuda.h>

namespace {
int something;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* /*code*/, CUjit_option* /*jit_options*/,
                           void** /*jit_values*/, unsigned /*jit_count*/, CUlibraryOption* /*options*/,
                           void** /*values*/, unsigned /*count*/) {
  *library = reinterpret_cast<CUlibrary>(&something);
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary /*library*/, const char* /*name*/) {
  *kernel = reinterpret_cast<CUkernel>(&something);
  return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary /*library*/) { return CUDA_SUCCESS; }

// mk/cudnn.mk gives every other function of cuda.h this body.
extern "C" CUresult temper_driver_is_a_stub() { return CUDA_ERROR_STUB_LIBRARY; }
