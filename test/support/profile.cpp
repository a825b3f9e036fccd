#include "test/support/profile.hpp"

#include <algorithm>
#include <cmath>

#include "temper/core/error.hpp"
#include "temper/core/json.hpp"

namespace temper::testing {
namespace {

TracedEvent traced_event(const Json& json) {
  TracedEvent event{json.at("ph"), json.value("cat", ""), json.at("name"), {json.at("pid"), json.at("tid")}};
  event.begin = std::llround(json.at("ts").get<double>() * 1000.0L);
  event.end = event.begin + std::llround(json.value("dur", 0.0) * 1000);
  const Json args = json.value("args", Json::object());
  for (const auto& item : args.items()) event.args[item.key()] = dump_json(item.value());
  if (json.contains("id")) event.args["id"] = dump_json(json["id"]);
  return event;
}

void check_nesting(std::vector<TracedEvent> slices) {
  std::erase_if(slices, [](const TracedEvent& event) { return event.phase != "X"; });
  std::ranges::sort(slices, {},
                    [](const TracedEvent& slice) { return std::tuple(slice.track, slice.begin, -slice.end); });
  std::vector<const TracedEvent*> open;
  for (const TracedEvent& slice : slices) {
    while (!open.empty() && (open.back()->track != slice.track || open.back()->end <= slice.begin)) open.pop_back();
    if (slice.end < slice.begin || (!open.empty() && !open.back()->encloses(slice))) FAIL(slice.name, " does not nest");
    open.push_back(&slice);
  }
}

}  // namespace

std::vector<TracedEvent> WrittenTrace::in_category(std::string_view category) const {
  std::vector<TracedEvent> found = events;
  std::erase_if(found, [&](const TracedEvent& event) { return event.category != category; });
  return found;
}

Words WrittenTrace::steps() const {
  Words names;
  for (const TracedEvent& event : events) {
    if (event.name.starts_with("ProfilerStep")) names.push_back(event.name);
  }
  return names;
}

WrittenTrace read_written_trace(const fs::path& iteration_folder) {
  const fs::path path = iteration_folder / "rank0.pt.trace.json.gz";
  const ProgramResult unzipped = run_program({"gzip", "--decompress", "--stdout", path});
  REQUIRE_MESSAGE(unzipped.status == 0, unzipped.err);
  Json json = parse_json(unzipped.out, path.string());
  WrittenTrace trace;
  for (const Json& event : json.at("traceEvents")) trace.events.push_back(traced_event(event));
  json.erase("traceEvents");
  const Json flat = json.flatten();
  for (const auto& item : flat.items()) trace.header[item.key()] = dump_json(item.value());
  check_nesting(trace.events);
  return trace;
}

Words profiler_schedule(int wait, int warmup, int active, int repeat) {
  return {"profiler.enabled=True", fmt::format("profiler.schedule.wait={}", wait),
          fmt::format("profiler.schedule.warmup={}", warmup), fmt::format("profiler.schedule.active={}", active),
          fmt::format("profiler.schedule.repeat={}", repeat)};
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing))
    names.insert(entry.path().filename());
  return names;
}

}  // namespace temper::testing
