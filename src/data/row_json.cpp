#include "src/data/row_json.hpp"

#include <algorithm>
#include <optional>

#include "src/data/text_stream.hpp"
#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

// Builds a value from the parser's events. The library's own builder searches an object for each key that it adds.
class RowJsonBuilder {
 public:
  RowJson result;
  std::optional<std::string> repeated_key;
  bool stopped_at_encoding = false;

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(RowJson::binary_t& /*value*/) { return false; }

  bool parse_error(size_t /*read*/, const std::string& /*token*/, const RowJson::exception& error) {
    stopped_at_encoding = std::string_view(error.what()).find("ill-formed UTF-8") != std::string_view::npos;
    return false;
  }

  bool start_array(size_t /*size*/) { return open(); }
  bool start_object(size_t /*size*/) { return open(); }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() { return add(close().values); }

  bool end_object() {
    Container members = close();
    std::vector<std::string_view> sorted(members.keys.begin(), members.keys.end());
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
      repeated_key = *twice;
      return false;
    }
    RowJson::object_t object;
    object.reserve(sorted.size());
    for (size_t i = 0; i < sorted.size(); ++i) {
      object.emplace_back(std::move(members.keys[i]), std::move(members.values[i]));
    }
    return add(std::move(object));
  }

  // The row's field in which parsing stopped.
  std::string last_field() const {
    return open_.empty() || open_[0].keys.empty() ? "the row" : quote(open_[0].keys.back());
  }

 private:
  struct Container {
    std::vector<std::string> keys;  // none for an array
    RowJson::array_t values;
  };

  bool open() {
    open_.emplace_back();
    return std::ssize(open_) <= kMaxJsonDepth;
  }

  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  bool add(RowJson value) {
    (open_.empty() ? result : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  std::vector<Container> open_;
};

std::string with_null_for_nan(std::string_view text) {
  std::string out;
  bool in_string = false;
  while (!text.empty()) {
    const bool is_nan = !in_string && text.starts_with("NaN");
    const std::string_view piece = text.substr(0, is_nan ? 3 : in_string && text.front() == '\\' ? 2 : 1);
    if (piece == "\"") in_string = !in_string;
    out += is_nan ? "null" : piece;
    text.remove_prefix(piece.size());
  }
  return out;
}

}  // namespace

RowJson parse_row_json(std::string_view text, std::string_view origin, int64_t first_line, int64_t first_column) {
  RowJsonBuilder builder;
  // The library takes a NUL for the end of the text.
  const bool has_nul = text.find('\0') != std::string_view::npos;
  if (!has_nul && RowJson::sax_parse(text, &builder)) return std::move(builder.result);
  if (builder.repeated_key) {
    throw InputError("{}:{}: the field {} appears twice", origin, first_line, quote(*builder.repeated_key));
  }
  if (const std::string mended = with_null_for_nan(text); mended != text) {
    return parse_row_json(mended, origin, first_line, first_column);
  }
  if (const std::optional<std::string> fault = encoding_fault(text); fault && builder.stopped_at_encoding) {
    throw InputError("{}:{}: {} {}", origin, first_line, builder.last_field(), *fault);
  }
  parse_json(text, origin, first_line, first_column);  // says what is wrong, and where
  throw std::logic_error("the two JSON parsers disagree");
}

std::string describe_json(const RowJson& value) { return describe_json(Json(value)); }

}  // namespace temper
