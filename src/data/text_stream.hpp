#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "src/data/byte_stream.hpp"

namespace temper {

inline bool is_line_break(char c) { return c == '\n' || c == '\r'; }

// Where the first line ends: at its line break, or at the end of the text.
size_t line_length(std::string_view text);

// A text file as UTF-8 without a byte-order mark, a block at a time. UTF-16 with a mark is converted.
// A line ends with LF, CRLF or CR.
class TextStream {
 public:
  explicit TextStream(ByteStream bytes);

  const std::string& name() const { return bytes_.name(); }

  // The bytes that are read and not yet consumed: `at_least` so many, unless the file ends sooner.
  // Valid until the next peek.
  std::string_view peek(size_t at_least = 1);
  void consume(size_t bytes);
  void consume_line_break();  // if one is next

  // Of the next byte, from 1.
  int64_t line() const { return line_; }
  int64_t column() const { return column_; }

 private:
  enum class Encoding : uint8_t { utf8, utf16_little, utf16_big };

  bool convert_utf16_block();  // false at the end

  ByteStream bytes_;
  Encoding encoding_ = Encoding::utf8;
  std::string converted_;  // from UTF-16
  size_t converted_consumed_ = 0;
  int64_t line_ = 1;
  int64_t column_ = 1;
  bool after_return_ = false;
};

// What is wrong with text that is not UTF-8 or has a NUL, and how to mend it: "has the byte 0xe9 after ...".
std::optional<std::string> encoding_fault(std::string_view text);

}  // namespace temper
