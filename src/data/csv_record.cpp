#include "src/data/csv_record.hpp"

#include <algorithm>

#include "src/data/text_stream.hpp"

namespace temper {
namespace {

size_t skip_spaces(std::string_view text, size_t at) { return std::min(text.find_first_not_of(' ', at), text.size()); }

size_t closing_quote(std::string_view text, size_t opening) {
  size_t at = text.find('"', opening + 1);
  while (at != std::string_view::npos && text.substr(at).starts_with("\"\"")) at = text.find('"', at + 2);
  return at;
}

// Adds the cell that starts at record.length, and moves that to the cell's end.
void scan_cell(CsvRecord& record, std::string_view text, char delimiter) {
  const auto ends_cell = [&](size_t at) {
    return at == text.size() || text[at] == delimiter || is_line_break(text[at]);
  };
  const size_t start = record.length;
  if (const size_t opening = skip_spaces(text, start); text.substr(opening).starts_with('"')) {
    const size_t closing = closing_quote(text, opening);
    const std::string_view inside = text.substr(opening + 1, closing - opening - 1);
    const bool closed = closing != std::string_view::npos;
    const size_t end = closed ? skip_spaces(text, closing + 1) : text.size();
    // Many programs never quote in a TSV file, where a cell may then start with speech: "Yes," she said.
    const bool is_speech =
        delimiter == '\t' && !ends_cell(end) && inside.find_first_of("\t\r\n") == std::string_view::npos;
    if (!is_speech) {
      record.cells.push_back({inside, /*quoted=*/true});
      record.length = end;
      if (!closed) record.fault = CsvRecord::Fault::unclosed_quote;
      if (!ends_cell(end)) record.fault = CsvRecord::Fault::text_after_quote;
      return;
    }
  }
  while (!ends_cell(record.length)) ++record.length;
  record.cells.push_back({text.substr(start, record.length - start)});
}

}  // namespace

std::string CsvCell::text() const {
  if (!quoted) return std::string(raw);
  std::string out;
  out.reserve(raw.size());
  for (size_t at = 0; at < raw.size(); ++at) {
    out += raw[at] == '\r' ? '\n' : raw[at];
    if (raw[at] == '"' || (raw[at] == '\r' && raw.substr(at).starts_with("\r\n"))) ++at;
  }
  return out;
}

size_t CsvRecord::width() const {
  size_t count = cells.size();
  while (count > 0 && cells[count - 1].is_blank()) --count;
  return count;
}

CsvRecord scan_csv_record(std::string_view text, char delimiter) {
  for (CsvRecord record;; ++record.length) {
    scan_cell(record, text, delimiter);
    if (record.cells.size() > kMaxCsvColumns) record.fault = CsvRecord::Fault::too_many_cells;
    if (record.fault != CsvRecord::Fault::none || !text.substr(record.length).starts_with(delimiter)) return record;
  }
}

}  // namespace temper
