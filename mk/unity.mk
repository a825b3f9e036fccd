# UNITY=1 compiles each folder as one unit, but for what nvcc compiles. That reads the libraries' headers once a folder,
# which makes a cold build much quicker and a small change much slower. CI uses it.

# Each source is included, so file-local names meet, and its anonymous namespace counts as a header's.
UNITY_ARGUMENTS = -Wno-shadow -Wshadow=local -Wno-subobject-linkage \
  $(addprefix -include ,$(UNIT_SOURCES)) -x c++ -c /dev/null -o $@

$(BUILD)/%/unity.o:
	@mkdir -p $(@D)
	@echo "  CXX   $*"
	@$(COMPILE) $(CXXFLAGS) $(UNITY_ARGUMENTS)

$(BUILD)/sim/%/unity.o:
	@mkdir -p $(@D)
	@echo "  SIM   $*"
	@$(COMPILE) $(CUDA_INCLUDES) $(SIM_FLAGS) $(UNITY_ARGUMENTS)

$(BUILD)/sim/kernels.o: test/sim/shim.hpp
	@mkdir -p $(@D)
	@echo "  SIM   the kernels"
	@$(COMPILE) $(CUDA_INCLUDES) $(SIM_FLAGS) -fdata-sections -include test/sim/shim.hpp $(UNITY_ARGUMENTS)
