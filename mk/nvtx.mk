# The tool that listens to NVTX in test/nvidia.

ifneq ($(if $(HAVE_CUDA),$(call cuda_folder_of,nvtx3/nvToolsExt.h,include targets/*/include)),)

$(BUILD)/test/nvidia/nvtx_tool.so: test/nvidia/nvtx_tool.cpp
	@mkdir -p $(@D)
	@echo "  CXX   $<"
	@$(CXX) $(CUDA_INCLUDES) -shared -fPIC $< -o $@

test-nvidia: $(BUILD)/test/nvidia/nvtx_tool.so train

endif
