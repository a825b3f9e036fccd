#include "src/profiler/trace_reader.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "src/profiler/json_scanner.hpp"
#include "temper/core/json_field.hpp"
#include "temper/core/text.hpp"

namespace temper::trace {
namespace {

// Within these, no sum or difference of two times overflows.
constexpr int64_t kLatestTime = 4'000'000'000'000'000'000;   // the year 2096
constexpr int64_t kLongestDuration = 1'000'000'000'000'000;  // 11 days
constexpr double kLargestCost = 1e30;
constexpr int kMostRanks = 1 << 24;

template <class Number>
std::optional<Number> parse_all(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

// Digit by digit: microseconds since 1970 leave a double no room for their fraction.
std::optional<int64_t> to_nanoseconds(std::string_view microseconds, int64_t limit) {
  const std::optional<double> rough = parse_all<double>(microseconds);
  if (!rough || *rough * 1000 > static_cast<double>(limit) || *rough * -1000 > kLongestDuration) return std::nullopt;
  if (microseconds.find_first_of("eE") != std::string_view::npos) return std::llround(*rough * 1000);
  const size_t point = std::min(microseconds.find('.'), microseconds.size());
  int64_t fraction = 0;  // in tenths of a nanosecond
  for (size_t at = point + 1; at <= point + 4; ++at) {
    fraction = fraction * 10 + (at < microseconds.size() ? microseconds[at] - '0' : 0);
  }
  return *parse_all<int64_t>(microseconds.substr(0, point)) * 1000 + (*rough < 0 ? -1 : 1) * ((fraction + 5) / 10);
}

class Reader {
 public:
  Reader(Input& input, const Visitor& visit, Keep keep)
      : origin_(input.origin()), json_(input), visit_(visit), keep_(keep) {}

  Header read() {
    if (json_.peek() == JsonScanner::kEnd) throw InputError("{}: the file is empty", origin_);
    if (json_.peek() == '[') {
      events();
    } else {
      if (json_.peek() != '{') json_.unexpected("a Chrome trace, which is JSON");
      json_.object([&](std::string_view key) { top_level(key); });
    }
    if (!has_events_) throw InputError("{}: this is no Chrome trace: it has no traceEvents", origin_);
    if (json_.peek() != JsonScanner::kEnd) json_.unexpected("the end of the file");
    return std::move(header_);
  }

 private:
  void top_level(std::string_view key) {
    if (key == "traceEvents") return events();
    if (key == "temperMerged") header_.merged = true;
    if (key != "temper" && key != "distributedInfo" && key != "deviceProperties" && key != "baseTimeNanoseconds") {
      return json_.skip();
    }
    if (key == "temper" && has_events_) json_.fail("\"temper\" must come before traceEvents");
    json_.peek();
    const int64_t line = json_.line();
    const int64_t column = json_.column();
    std::string text;
    json_.copy(text, [&] { json_.skip(); });
    const Json value = parse_json(text, origin_, line, column);
    const JsonField field(value, origin_, std::string(key));
    if (key == "temper") {
      our_header(field.object());
    } else if (key == "baseTimeNanoseconds") {
      header_.base_time = field.integer(0, kLatestTime, 0);
    } else if (key == "distributedInfo") {
      if (field["rank"]) header_.rank = static_cast<int>(field["rank"].integer(0, kMostRanks));
      header_.ranks = static_cast<int>(field["world_size"].integer(1, kMostRanks, 1));
    } else if (const std::vector<JsonField> devices = field.items(); !devices.empty() && header_.device.empty()) {
      header_.device = devices.front()["name"].text("");
    }
  }

  void our_header(const JsonField& temper) {
    header_.ours = true;
    header_.run = temper["run"].text("");
    header_.device = temper["device"].text(header_.device);
    header_.dtype = temper["dtype"].text("");
    header_.cuda = temper["cuda"].flag();
    header_.cut = temper["cut"].text("");
    const auto ceiling = [&](std::string_view name) {
      const JsonField field = temper["ceilings"][name];
      const double value = field.number(0);
      if (value != 0 && value < 1) field.refuse("it must be at least 1");
      return value;
    };
    header_.peak_flops = ceiling("flops_per_second");
    header_.peak_bytes = ceiling("bytes_per_second");
    for (const std::string& key : temper["settings"].names()) header_.settings[key] = temper["settings"][key].text("");
  }

  void events() {
    if (has_events_) json_.fail("a second traceEvents");
    has_events_ = true;
    json_.array([&] {
      if (json_.peek() != '{') json_.unexpected("an event, which is an object");
      clear_event();
      json_.object([&](std::string_view key) {
        if (keep_ == Keep::fields || key == "pid" || key == "ts" || key == "id") return member(key);
        event_.rest += "," + dump_json(key) + ": ";
        json_.copy(event_.rest, [&] { member(key); });
      });
      if (event_.phase.empty()) json_.fail("this is no Chrome trace: an event has no \"ph\"");
      if (event_.phase == "X" && !(event_.time && event_.duration)) {
        json_.fail(fmt::format("the slice {} has no \"{}\"", quote(event_.name), event_.time ? "dur" : "ts"));
      }
      visit_(event_, header_);
    });
  }

  // Keeps the strings' memory.
  void clear_event() {
    Event& e = event_;
    for (std::string* text : {&e.phase, &e.category, &e.name, &e.process, &e.thread, &e.id, &e.label, &e.rest}) {
      text->clear();
    }
    e.time = e.duration = std::nullopt;
    e.external_id = e.correlation = 0;
    e.flops = e.bytes = e.rows = 0;
  }

  void member(std::string_view key) {
    if (key == "ph") return json_.string(event_.phase);
    if (key == "cat") return json_.string(event_.category);
    if (key == "name") return json_.string(event_.name);
    if (key == "pid") return identifier(event_.process);
    if (key == "tid") return identifier(event_.thread);
    if (key == "id") return identifier(event_.id);
    if (key == "ts") return time(event_.time, key, kLatestTime);
    if (key == "dur") return time(event_.duration, key, kLongestDuration);
    if (key == "args" && json_.peek() == '{') return json_.object([&](std::string_view name) { argument(name); });
    json_.skip();
  }

  void identifier(std::string& out) {
    constexpr size_t kLongest = 256;
    if (json_.at_number()) {
      out = json_.number();
      return;
    }
    json_.string(out);
    if (out.size() > kLongest) json_.fail(fmt::format("the id {} has more than {} bytes", quote(out), kLongest));
    out.insert(0, 1, '"');
  }

  void time(std::optional<int64_t>& out, std::string_view key, int64_t limit) {
    const std::string_view text = json_.number();
    out = to_nanoseconds(text, limit);
    if (!out) json_.fail(fmt::format("\"{}\" is {}, which is out of range for microseconds", key, quote(text)));
  }

  // Programs put what they like in args, so a name of ours with a value of another type is not ours.
  void argument(std::string_view key) {
    if (json_.at_number()) {
      if (key == "External id" || key == "external id") return link(event_.external_id, key);
      if (key == "correlation") return link(event_.correlation, key);
      if (key == "flops") return cost(event_.flops, key);
      if (key == "bytes") return cost(event_.bytes, key);
    }
    if ((key == "name" || key == "labels") && json_.peek() == '"') return json_.string(event_.label);
    if (key == "Input Dims") return first_dimension();
    json_.skip();
  }

  void link(int64_t& out, std::string_view key) {
    const std::string_view text = json_.number();
    if (const auto value = parse_all<int64_t>(text)) {
      out = *value;
    } else if (const auto large = parse_all<uint64_t>(text)) {
      out = static_cast<int64_t>(*large);
    } else {
      json_.fail(fmt::format("\"{}\" is {}, which is no 64-bit integer", key, quote(text)));
    }
  }

  void cost(double& out, std::string_view key) {
    const std::string_view text = json_.number();
    out = parse_all<double>(text).value_or(-1);
    if (out < 0 || out > kLargestCost) json_.fail(fmt::format("\"{}\" is {}, which is out of range", key, quote(text)));
  }

  void first_dimension() {
    if (json_.peek() == '[') return json_.array([&] { first_dimension(); });
    if (event_.rows != 0 || !json_.at_number()) return json_.skip();
    event_.rows = std::clamp(parse_all<double>(json_.number()).value_or(0), 0.0, kLargestCost);
  }

  std::string origin_;
  JsonScanner json_;
  const Visitor& visit_;
  Keep keep_;
  Header header_;
  Event event_;
  bool has_events_ = false;
};

}  // namespace

Header read_trace(const fs::path& path, const Visitor& visit, Keep keep) {
  File file = File::open(path);
  Input input([&](std::span<char> out) { return static_cast<size_t>(file.read_some(out)); }, path.string());
  return Reader(input, visit, keep).read();
}

Header read_trace_bytes(std::string_view bytes, const std::string& origin, const Visitor& visit, Keep keep) {
  const auto read = [&](std::span<char> out) {
    const size_t count = bytes.copy(out.data(), out.size());
    bytes.remove_prefix(count);
    return count;
  };
  Input input(read, origin);
  return Reader(input, visit, keep).read();
}

std::vector<fs::path> files_in(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};
  std::vector<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    if (!entry.path().filename().string().starts_with('.')) entries.push_back(entry.path());
  }
  if (error) throw InputError("{}: cannot read: {}", path.string(), error.message());
  std::ranges::sort(entries);
  for (const std::string suffix : {".pt.trace.json", ".json"}) {
    std::vector<fs::path> files;
    for (const fs::path& entry : entries) {
      if (entry.string().ends_with(suffix) || entry.string().ends_with(suffix + ".gz")) files.push_back(entry);
    }
    if (!files.empty()) return files;
  }
  const auto window = std::ranges::find_if(
      entries, [](const fs::path& entry) { return entry.filename().string().starts_with("iteration"); });
  throw InputError("{}: the folder has no trace (*.json or *.json.gz){}", path.string(),
                   window == entries.end() ? "" : ". Name one window, such as " + window->string());
}

}  // namespace temper::trace
