#pragma once

#include <memory>
#include <optional>

#include "src/data/row.hpp"
#include "temper/config/config.hpp"
#include "temper/core/numeric.hpp"

namespace temper {

inline constexpr int64_t kMaxRowBytes = 16 * kMiB;

// A row's text and where it starts. Finding it is quick, so that the slow part, parsing, can be left to many threads.
struct RawRow {
  std::string text;
  int64_t line = 1;
  int64_t column = 1;
  int64_t number = 0;  // from 1, in its file
};

// The rows of one file, in order.
class RowSource {
 public:
  virtual ~RowSource() = default;

  virtual std::optional<RawRow> next() = 0;
  virtual Row parse(const RawRow& raw) const = 0;  // threads may call it at once

  // Blank lines and rows of empty cells that next() has passed over so far.
  virtual int64_t blank_rows() const { return 0; }
};

// How a flat file of token ids becomes rows of "input_ids": dataset.token_dtype, and max_seq_len.
struct TokenRowShape {
  TokenDType dtype = TokenDType::automatic;
  int64_t length = 0;
};

// Tells the kind of file by its content. `name` is what messages call it.
std::unique_ptr<RowSource> open_rows(const fs::path& path, const std::string& name, TokenRowShape token_rows = {});

// Throws, with a way to convert the file, if its extension is that of a kind that we cannot read.
void check_readable_extension(const std::string& name);

// Whether the extension is that of a data file, readable or not.
bool has_data_extension(const std::string& name);
bool has_readable_extension(const std::string& name);

}  // namespace temper
