#include "src/profiler/trace_reader.hpp"
#include "test/fuzz/fuzz.hpp"

namespace temper::fuzz {

extern "C" int fuzz_trace(const uint8_t* data, size_t size) {
  return run(data, size, [](std::string_view input) {
    const auto visit = [](const trace::Event& event, const trace::Header& /*header*/) {
      require(event.phase != "X" || (event.time && event.duration), "a slice lacks a time");
    };
    for (const trace::Keep keep : {trace::Keep::fields, trace::Keep::text}) {
      trace::read_trace_bytes(input, "trace.json", visit, keep);
    }
  });
}

}  // namespace temper::fuzz
