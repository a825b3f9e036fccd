#include "src/data/text_stream.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper {

size_t line_length(std::string_view text) {
  return std::find_if(text.begin(), text.end(), [](char c) { return is_line_break(c); }) - text.begin();
}

TextStream::TextStream(ByteStream bytes) : bytes_(std::move(bytes)) {
  using namespace std::string_view_literals;
  const std::string_view head = bytes_.peek(4);
  if (head.starts_with("\xff\xfe\0\0"sv) || head.starts_with("\0\0\xfe\xff"sv)) {
    throw InputError("{}: the file is in UTF-32; save it as UTF-8", name());
  }
  if (head.starts_with("\xff\xfe")) encoding_ = Encoding::utf16_little;
  if (head.starts_with("\xfe\xff")) encoding_ = Encoding::utf16_big;
  if (encoding_ != Encoding::utf8) bytes_.consume(2);
  while (peek(3).starts_with("\xef\xbb\xbf")) consume(3);  // a second program may have added a second mark
  column_ = 1;
}

std::string_view TextStream::peek(size_t at_least) {
  if (encoding_ == Encoding::utf8) return bytes_.peek(at_least);
  while (converted_.size() - converted_consumed_ < at_least) {
    if (!convert_utf16_block()) break;
  }
  return std::string_view(converted_).substr(converted_consumed_);
}

void TextStream::consume(size_t bytes) {
  for (std::string_view rest = peek(0).substr(0, bytes); !rest.empty();) {
    if (const size_t length = line_length(rest); length > 0) {
      column_ += static_cast<int64_t>(length);
      after_return_ = false;
      rest.remove_prefix(length);
      continue;
    }
    if (rest.front() == '\r' || !after_return_) ++line_;
    column_ = 1;
    after_return_ = rest.front() == '\r';
    rest.remove_prefix(1);
  }
  if (encoding_ == Encoding::utf8) {
    bytes_.consume(bytes);
  } else {
    converted_consumed_ += bytes;
  }
}

void TextStream::consume_line_break() {
  const std::string_view next = peek(2);
  if (!next.empty() && is_line_break(next.front())) consume(next.starts_with("\r\n") ? 2 : 1);
}

bool TextStream::convert_utf16_block() {
  constexpr size_t kPairBytes = 4;
  const std::string_view in = bytes_.peek(kPairBytes);
  if (in.empty()) return false;
  converted_.erase(0, std::exchange(converted_consumed_, 0));
  const size_t high = encoding_ == Encoding::utf16_big ? 0 : 1;
  size_t at = 0;
  const auto next_unit = [&] {
    if (at + 2 > in.size()) throw InputError("{}: its UTF-16 ends inside a character", name());
    const int32_t unit = static_cast<uint8_t>(in[at + high]) << 8 | static_cast<uint8_t>(in[at + 1 - high]);
    at += 2;
    return unit;
  };
  // What may be the start of a pair waits for the next block.
  while (at == 0 || at + kPairBytes <= in.size()) {
    int32_t code = next_unit();
    if (code >= 0xd800 && code < 0xe000) {
      const int32_t low = code < 0xdc00 ? next_unit() : 0;
      if (low < 0xdc00 || low >= 0xe000) {
        throw InputError("{}:{}: broken UTF-16: half of a surrogate pair", name(),
                         line_ + std::ranges::count(converted_, '\n'));
      }
      code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
    }
    std::array<uint8_t, 4> encoded{};
    const auto length = utf8proc_encode_char(code, encoded.data());
    converted_.append(reinterpret_cast<const char*>(encoded.data()), length);
  }
  bytes_.consume(at);
  return true;
}

std::optional<std::string> encoding_fault(std::string_view text) {
  constexpr int64_t kContext = 30;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  for (int64_t at = 0; at < std::ssize(text);) {
    int32_t code = bytes[at];
    const int64_t length = code < 0x80 ? 1 : utf8proc_iterate(bytes + at, std::ssize(text) - at, &code);
    if (length > 0 && code != 0) {
      at += length;
      continue;
    }
    int64_t from = std::max<int64_t>(0, at - kContext);
    while (from < at && (bytes[from] & 0xc0) == 0x80) ++from;  // not inside a character
    return fmt::format("has the byte 0x{:02x} {}, {}", bytes[at],
                       at == 0 ? "at its start" : "after " + quote(text.substr(from, at - from)),
                       code == 0 ? "which text does not have: the file is binary or damaged"
                                 : "which is not UTF-8. Save the file as UTF-8, or convert it from its encoding, as "
                                   "with iconv -f windows-1252 -t utf-8");
  }
  return std::nullopt;
}

}  // namespace temper
