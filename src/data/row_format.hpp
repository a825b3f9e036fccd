#pragma once

#include <memory>

#include "src/data/row.hpp"
#include "temper/data/dataset.hpp"

namespace temper {

// Turns a row into an example, not yet cut to max_seq_len. Threads may share one.
class RowFormat {
 public:
  virtual ~RowFormat() = default;

  // The fields that it reads.
  virtual std::span<const std::string_view> fields() const = 0;
  virtual Example encode(const Row& row) const = 0;
  // Why a whole example can have no token to predict, for the message when all are like that.
  virtual std::string_view why_no_targets() const = 0;
};

// The one format that the row's fields fit.
DatasetFormat detect_format(const Row& row);

// `format` is one that reads rows: not automatic or synthetic.
std::unique_ptr<RowFormat> make_row_format(DatasetFormat format, const DatasetOptions& options);

}  // namespace temper
