#include "src/data/json_rows.hpp"

#include <algorithm>

#include "src/data/line_rows.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

constexpr std::string_view kJsonBlanks = " \t\r\n";

// Follows JSON's strings and brackets a byte at a time. Whether the text is valid is left to the parser.
class JsonNesting {
 public:
  void advance(char c) {
    if (escaped_) {
      escaped_ = false;
    } else if (c == '"') {
      in_string_ = !in_string_;
    } else if (in_string_) {
      escaped_ = c == '\\';
    } else if (c == '{' || c == '[') {
      ++depth_;
    } else if (c == '}' || c == ']') {
      --depth_;
    }
  }

  bool in_string() const { return in_string_; }
  bool at_depth(int64_t depth) const { return depth_ == depth && !in_string_; }

 private:
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

class JsonLines : public LineRows {
 public:
  using LineRows::LineRows;

  Row parse(const RawRow& raw) const override { return {parse_row_json(raw.text, name(), raw.line), place(raw)}; }
};

// Rows that end where their brackets do: an array's elements, or objects one after another.
class BracketedJsonRows : public RowSource {
 public:
  explicit BracketedJsonRows(TextStream stream) : stream_(std::move(stream)), in_array_(skip_blanks() == '[') {
    if (in_array_) stream_.consume(1);
  }

  std::optional<RawRow> next() override {
    if (in_array_ ? !reach_element() : !skip_blanks()) return std::nullopt;
    RawRow row{.line = stream_.line(), .column = stream_.column(), .number = ++rows_};
    // A line break inside a string means a lost quote, so stop there for the parser to say so.
    read_until(row, [nesting = JsonNesting(), started = false, ended = false](char c) mutable {
      if (ended || (started && nesting.at_depth(0) && (c == ',' || c == ']'))) return true;
      nesting.advance(c);
      started = true;
      ended = (nesting.at_depth(0) && (c == '}' || c == ']')) || (nesting.in_string() && is_line_break(c));
      return false;
    });
    return row;
  }

  Row parse(const RawRow& raw) const override {
    return {parse_row_json(raw.text, stream_.name(), raw.line, raw.column), place(raw)};
  }

 private:
  // A whole array may be on one line, so its rows are numbered too.
  std::string place(const RawRow& row) const {
    return fmt::format("{}:{} (row {})", stream_.name(), row.line, row.number);
  }

  // The next byte that is not blank, left unconsumed.
  std::optional<char> skip_blanks() {
    for (std::string_view block; !(block = stream_.peek()).empty();) {
      const size_t at = block.find_first_not_of(kJsonBlanks);
      stream_.consume(std::min(at, block.size()));
      if (at != std::string_view::npos) return block[at];
    }
    return std::nullopt;
  }

  template <class IsPastRow>
  void read_until(RawRow& row, IsPastRow is_past_row) {
    for (std::string_view block; !(block = stream_.peek()).empty();) {
      size_t length = 0;
      while (length < block.size() && !is_past_row(block[length])) ++length;
      row.text += block.substr(0, length);
      stream_.consume(length);
      if (std::ssize(row.text) > kMaxRowBytes) refuse_long_row(place(row), row.text, ", or lacks a closing bracket");
      if (length < block.size()) return;
    }
  }

  // Moves past the comma to the array's next element, or past the array's end.
  bool reach_element() {
    const std::optional<char> next = skip_blanks();
    if (next == ']') {
      stream_.consume(1);
      in_array_ = false;
      if (skip_blanks()) reject_here("the end of the file after the array");
      return false;
    }
    if (rows_ > 0) {
      if (next != ',') reject_here("',' or ']'");
      stream_.consume(1);
    }
    if (const std::optional<char> first = skip_blanks(); !first || first == ']' || first == ',')
      reject_here(rows_ > 0 ? "a row after the comma" : "a row");
    return true;
  }

  [[noreturn]] void reject_here(std::string_view expected) {
    const std::string_view rest = stream_.peek(60).substr(0, 60);
    throw InputError(
        "{}:{}:{}: invalid JSON: expected {}, but {}", stream_.name(), stream_.line(), stream_.column(), expected,
        rest.empty() ? "the file is cut short" : "found " + quote(rest.substr(0, rest.find_first_of("\r\n"))));
  }

  TextStream stream_;
  bool in_array_;
  int64_t rows_ = 0;
};

// Whether the first row is an array, or an object whose first line is open-ended: in JSON Lines, it would be closed.
bool is_bracketed(std::string_view head) {
  head.remove_prefix(std::min(head.find_first_not_of(kJsonBlanks), head.size()));
  const std::string_view line = head.substr(0, line_length(head));
  const size_t last = line.find_last_not_of(kJsonBlanks);
  if (head.starts_with('[')) return true;
  return !line.empty() && line.size() < head.size() && (line[last] == '{' || line[last] == '[');
}

}  // namespace

std::unique_ptr<RowSource> open_json_rows(TextStream stream) {
  if (is_bracketed(stream.peek(kSniffBytes))) return std::make_unique<BracketedJsonRows>(std::move(stream));
  return std::make_unique<JsonLines>(std::move(stream));
}

}  // namespace temper
