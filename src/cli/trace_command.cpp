#include "src/cli/commands.hpp"
#include "temper/core/error.hpp"
#include "temper/core/text.hpp"
#include "temper/profiler/trace_tools.hpp"

namespace temper::cli {
namespace {

std::vector<fs::path> trace_paths(const Arguments& arguments) {
  const std::vector<std::string> words = arguments.operands();
  if (words.empty()) throw InputError("name a trace, or a folder of them; see --help");
  return {words.begin(), words.end()};
}

trace::Output trace_output(Arguments& arguments) {
  return arguments.take_flag("--json") ? trace::Output::json : trace::Output::text;
}

std::optional<fs::path> file_option(Arguments& arguments, std::string_view name) {
  const std::optional<std::string> value = arguments.take_option(name);
  if (!value) return std::nullopt;
  if (value->empty() || fs::is_directory(expand_home(*value))) {
    throw InputError("{} is {}, but must name a file", name, quote(*value));
  }
  return expand_home(*value);
}

int run_trace(Arguments& arguments) {
  const std::string action = arguments.take_first().value_or("");
  if (action == "summary") {
    const trace::Output output = trace_output(arguments);
    const std::optional<fs::path> html = file_option(arguments, "--html");
    fmt::print("{}", trace::summarize(trace_paths(arguments), output, html));
  } else if (action == "diff") {
    const trace::Output output = trace_output(arguments);
    const std::vector<fs::path> paths = trace_paths(arguments);
    if (paths.size() != 2) throw InputError("trace diff takes two paths, before and after, but got {}", paths.size());
    fmt::print("{}", trace::diff(paths[0], paths[1], output));
  } else if (action == "merge") {
    const fs::path out = file_option(arguments, "--out").value_or("merged.json.gz");
    fmt::print("{}", trace::merge(trace_paths(arguments), out));
  } else {
    throw InputError("trace needs summary, diff or merge{}; see --help",
                     action.empty() ? "" : ", not " + quote(action));
  }
  return 0;
}

}  // namespace

const Command kTraceCommand{"trace", "trace summary|diff|merge PATH ...", "read traces, Temper's or PyTorch's",
                            R"(A PATH is a Chrome trace, gzipped or not, or a folder with one for each rank.

  summary PATH ...     where each rank's time went
    --json             as JSON
    --html FILE        also writes the report page for one trace
  diff BEFORE AFTER    what changed in the mean step, the largest change first
    --json             as JSON
  merge PATH ...       puts all ranks on one timeline, and names the straggler
    --out FILE         where to; merged.json.gz by default

Example:
  ./train trace summary runs/demo-1/profiling_outputs/iteration-12
)",
                            run_trace};

}  // namespace temper::cli
