#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

inline constexpr size_t kMaxCsvColumns = 16'384;  // as in Excel

struct CsvCell {
  std::string_view raw;  // inside its quotes, if it has them
  bool quoted = false;

  bool is_blank() const { return raw.find_first_not_of(" \t") == std::string_view::npos; }
  std::string text() const;  // with doubled quotes undone, and LF for every line break
};

// One line of a table, or several if a quoted cell has line breaks.
struct CsvRecord {
  enum class Fault : uint8_t { none, unclosed_quote, text_after_quote, too_many_cells };

  std::vector<CsvCell> cells;  // after a fault, the last one has it
  size_t length = 0;           // up to its line break, its fault or the end of the text
  Fault fault = Fault::none;

  size_t width() const;  // without blank cells at the end
};

// The record at the start of `text`, as RFC 4180 has it. Beyond that, spaces may surround a quoted cell, and a quote
// inside an unquoted cell is text.
CsvRecord scan_csv_record(std::string_view text, char delimiter);

}  // namespace temper
