# The assembler embeds the pages' HTML, CSS and JavaScript, so the compiler's lists of dependencies lack them.

$(patsubst %,$(BUILD)/src/profiler/%.cpp.o,page report memory_timeline): $(wildcard src/profiler/pages/*)
$(BUILD)/src/train/curves.cpp.o: $(wildcard src/train/pages/*)
