#pragma once

#include "src/data/byte_stream.hpp"
#include "src/data/row_source.hpp"

namespace temper {

// Whether the bytes start as a NumPy array or one of llm.c's data files does.
bool has_token_header(std::string_view head);

// A flat file of little-endian token ids, after such a header or none, as rows of "input_ids".
std::unique_ptr<RowSource> open_token_rows(ByteStream stream, TokenRowShape shape);

}  // namespace temper
