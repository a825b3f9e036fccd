#pragma once

#include <set>
#include <string>
#include <vector>

#include "test/support/tiny_run.hpp"

// Reads what the profiler wrote, with none of its code.
namespace temper::testing {

struct TracedEvent {
  std::string phase;
  std::string category;
  std::string name;
  std::pair<int64_t, int64_t> track;
  int64_t begin = 0;  // nanoseconds
  int64_t end = 0;
  std::map<std::string, std::string> args;  // as JSON text; an arrow's id is here too

  int64_t number(const std::string& key) const { return std::stoll(args.at(key)); }
  bool encloses(const TracedEvent& other) const {
    return track == other.track && begin <= other.begin && other.end <= end;
  }
};

struct WrittenTrace {
  std::map<std::string, std::string> header;  // JSON text by JSON pointer: "/temper/run"
  std::vector<TracedEvent> events;

  std::vector<TracedEvent> in_category(std::string_view category) const;
  Words steps() const;  // "ProfilerStep#4", ...
};

// Also checks that the slices of each track nest.
WrittenTrace read_written_trace(const fs::path& iteration_folder);

// Turns the profiler on.
Words profiler_schedule(int wait, int warmup, int active, int repeat);

std::set<std::string> names_in(const fs::path& folder);  // none if it is missing

}  // namespace temper::testing
