# The assembler embeds the pages' HTML, CSS and JavaScript, so the compiler's lists of dependencies lack them.

$(patsubst %,$(BUILD)/src/profiler/%.cpp.o,page report memory_timeline) $(BUILD)/src/profiler/unity.o: \
  $(wildcard src/profiler/pages/*)
$(BUILD)/src/train/curves.cpp.o $(BUILD)/src/train/unity.o: $(wildcard src/train/pages/*)
