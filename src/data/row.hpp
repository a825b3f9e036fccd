#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "src/data/row_json.hpp"
#include "temper/core/error.hpp"

namespace temper {

// One record of a data set: named fields, whatever kind of file they came from.
// A field's name matches in any letter case, with spaces around it, and with a space or '-' for '_'.
class Row {
 public:
  // Cells come from a CSV or TSV file. Each is a string, an empty one "", and may spell a number or a list in JSON.
  enum class Values : uint8_t { typed, cells };

  // `place` starts each message about the row, as in "train.jsonl:7".
  Row(RowJson fields, std::string place, Values values = Values::typed);

  bool holds_cells() const { return values_ == Values::cells; }

  bool has_column(std::string_view name) const;  // even if its value is null
  // Null if the field is missing or null.
  const RowJson* find(std::string_view name) const;

  const std::string& text(std::string_view name) const;
  std::string_view text_or_empty(std::string_view name) const;
  // A list of whole numbers.
  std::vector<int64_t> integers(std::string_view name) const;

  // As the file spells them.
  std::vector<std::string> columns_except(std::span<const std::string_view> names = {}) const;

  template <class... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) const {
    throw InputError("{}: {}", place_, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  const RowJson& get(std::string_view name) const;

  RowJson fields_;
  std::string place_;
  Values values_;
};

// `"a", "b", "c"`, cut if there are very many.
std::string quote_list(std::span<const std::string> names);

}  // namespace temper
