#include "src/data/json_rows.hpp"

#include <algorithm>

#include "temper/core/text.hpp"

namespace temper {
namespace {

constexpr std::string_view kJsonBlanks = " \t\r\n";

bool is_line_break(char c) { return c == '\n' || c == '\r'; }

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

class JsonRows : public RowSource {
 public:
  JsonRows(TextStream stream, std::string name) : stream_(std::move(stream)), name_(std::move(name)) {
    const std::optional<char> first = skip_blanks();
    if (first == '[') {
      layout_ = Layout::array;
      advance(1);
    } else if (first == '{') {
      const std::string_view rest = stream_.peek().substr(1);
      const size_t next = rest.find_first_not_of(" \t");
      if (next != std::string_view::npos && is_line_break(rest[next])) layout_ = Layout::indented_objects;
    }
  }

  std::optional<RawRow> next() override {
    if (layout_ == Layout::array ? !reach_element() : !skip_blanks()) return std::nullopt;
    RawRow row{.line = line_, .column = column_, .number = ++rows_};
    if (layout_ == Layout::lines) {
      read_until(row, is_line_break);
      return row;
    }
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
    return {parse_row_json(raw.text, name_, raw.line, raw.column), place(raw)};
  }

 private:
  enum class Layout : uint8_t { lines, array, indented_objects, after_array };

  // A whole array may be on one line, so its rows are numbered too.
  std::string place(const RawRow& row) const {
    return layout_ == Layout::lines ? fmt::format("{}:{}", name_, row.line)
                                    : fmt::format("{}:{} (row {})", name_, row.line, row.number);
  }

  // Consumes bytes that peek() has shown. A line ends with LF, CRLF or CR.
  void advance(size_t bytes) {
    for (const char c : stream_.peek().substr(0, bytes)) {
      if (c == '\r' || (c == '\n' && previous_ != '\r')) ++line_;
      column_ = is_line_break(c) ? 1 : column_ + 1;
      previous_ = c;
    }
    stream_.consume(bytes);
  }

  // The next byte that is not blank, left unconsumed.
  std::optional<char> skip_blanks() {
    for (std::string_view block; !(block = stream_.peek()).empty();) {
      const size_t at = block.find_first_not_of(kJsonBlanks);
      advance(std::min(at, block.size()));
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
      advance(length);
      if (std::ssize(row.text) > kMaxRowBytes) {
        throw InputError("{}: the row that starts {} is longer than the limit of {}{}", place(row), quote(row.text),
                         format_bytes(kMaxRowBytes), layout_ == Layout::lines ? "" : ", or lacks a closing bracket");
      }
      if (length < block.size()) return;
    }
  }

  // Moves past the comma to the array's next element, or past the array's end.
  bool reach_element() {
    const std::optional<char> next = skip_blanks();
    if (next == ']') {
      advance(1);
      layout_ = Layout::after_array;
      if (skip_blanks()) reject_here("the end of the file after the array");
      return false;
    }
    if (rows_ > 0) {
      if (next != ',') reject_here("',' or ']'");
      advance(1);
    }
    if (const std::optional<char> first = skip_blanks(); !first || first == ']' || first == ',')
      reject_here(rows_ > 0 ? "a row after the comma" : "a row");
    return true;
  }

  [[noreturn]] void reject_here(std::string_view expected) {
    const std::string_view rest = stream_.peek().substr(0, 60);
    throw InputError(
        "{}:{}:{}: invalid JSON: expected {}, but {}", name_, line_, column_, expected,
        rest.empty() ? "the file is cut short" : "found " + quote(rest.substr(0, rest.find_first_of("\r\n"))));
  }

  TextStream stream_;
  std::string name_;
  Layout layout_ = Layout::lines;
  int64_t line_ = 1;
  int64_t column_ = 1;
  int64_t rows_ = 0;
  char previous_ = 0;
};

}  // namespace

std::unique_ptr<RowSource> open_json_rows(TextStream stream, std::string name) {
  return std::make_unique<JsonRows>(std::move(stream), std::move(name));
}

}  // namespace temper
