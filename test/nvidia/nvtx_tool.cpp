// A tool that listens to NVTX as Nsight Systems does, and prints each range with those around it.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <string>

namespace {

std::string open_ranges;

int NVTX_API on_push(const char* name) {
  open_ranges += std::string("/") + name;
  std::puts(open_ranges.c_str());
  return 0;
}

int NVTX_API on_pop() {
  open_ranges.erase(open_ranges.rfind('/'));
  return 0;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX calls it by this name
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(on_push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(on_pop);
  return 1;
}
