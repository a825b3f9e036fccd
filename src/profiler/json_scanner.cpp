#include "src/profiler/json_scanner.hpp"

#include <utf8proc.h>

#include <array>
#include <cctype>

#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper::trace {
namespace {

constexpr size_t kLongestNumber = 400;  // a double printed with %f
constexpr int32_t kReplacementCharacter = 0xfffd;

bool is_digit(int c) { return c >= '0' && c <= '9'; }

void append_utf8(std::string& out, int32_t code) {
  std::array<uint8_t, 4> bytes{};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  out.append(bytes.begin(),
             bytes.begin() + utf8proc_encode_char(surrogate ? kReplacementCharacter : code, bytes.data()));
}

}  // namespace

JsonScanner::JsonScanner(Input& input) : input_(input), block_(input.next()) {
  if (block_.starts_with("\xff\xfe") || block_.starts_with("\xfe\xff")) fail("the file is in UTF-16; save it as UTF-8");
  if (block_.starts_with("\xef\xbb\xbf")) block_.remove_prefix(3);
}

void JsonScanner::fail(std::string_view problem) const {
  throw InputError("{}:{}:{}: {}", input_.origin(), line(), column(), problem);
}

void JsonScanner::unexpected(std::string_view wanted) {
  constexpr size_t kShown = 30;
  if (current() == kEnd) fail(fmt::format("the trace is cut short: expected {}", wanted));
  const std::string_view near = block_.substr(at_, kShown);
  fail(fmt::format("expected {}, but found {}", wanted, quote(near.substr(0, near.find('\n', 1)))));
}

void JsonScanner::flush_copy() {
  copy_->append(block_.substr(copied_to_, at_ - copied_to_));
  if (copy_->size() > kMaxRaw) fail(fmt::format("a value of more than {}", format_bytes(kMaxRaw)));
}

bool JsonScanner::refill() {
  if (copy_ != nullptr) flush_copy();
  block_offset_ += std::ssize(block_);
  at_ = copied_to_ = 0;
  block_ = input_.next();
  return !block_.empty();
}

int JsonScanner::peek() {
  for (;; ++at_) {
    const int c = current();
    if (c == '\n') {
      ++line_;
      line_offset_ = block_offset_ + static_cast<int64_t>(at_) + 1;
    } else if (c != ' ' && c != '\t' && c != '\r') {
      return c;
    }
  }
}

bool JsonScanner::at_number() {
  const int c = peek();
  return c == '-' || is_digit(c);
}

void JsonScanner::expect(char wanted) {
  if (peek() != wanted) unexpected(fmt::format("'{}'", wanted));
  ++at_;
}

bool JsonScanner::open(char opening, char closing) {
  expect(opening);
  if (++depth_ > kMaxDepth) fail(fmt::format("nested more than {} deep", kMaxDepth));
  return peek() != closing || go_on(closing);
}

bool JsonScanner::go_on(char closing) {
  const int c = peek();
  if (c != ',' && c != closing) unexpected(fmt::format("',' or '{}'", closing));
  ++at_;
  if (c == closing) --depth_;
  return c == ',';
}

void JsonScanner::string(std::string& out) {
  if (peek() != '"') unexpected("a string");
  ++at_;
  out.clear();
  for (;;) {
    const char* const begin = block_.data() + at_;
    const char* const end = block_.data() + block_.size();
    const char* plain = begin;
    while (plain != end && *plain != '"' && *plain != '\\' && static_cast<uint8_t>(*plain) >= ' ') ++plain;
    out.append(begin, plain - begin);
    at_ += plain - begin;
    if (out.size() > kMaxString) fail(fmt::format("a string of more than {}", format_bytes(kMaxString)));
    const int c = current();
    if (c < ' ') unexpected("the end of a string");
    if (c == '"') break;
    if (c == '\\') {
      ++at_;
      escape(out);
    }
  }
  ++at_;
}

int32_t JsonScanner::code_unit() {
  int32_t unit = 0;
  for (int i = 0; i < 4; ++i, ++at_) {
    const int c = current();
    if (c == kEnd || std::isxdigit(c) == 0) unexpected("a hexadecimal digit");
    unit = unit * 16 + (is_digit(c) ? c - '0' : std::tolower(c) - 'a' + 10);
  }
  return unit;
}

// After a backslash. Half a surrogate pair, which Python writes for a broken file name, becomes U+FFFD.
void JsonScanner::escape(std::string& out) {
  constexpr std::string_view kWritten = "\"\\/bfnrt";
  constexpr std::string_view kMeant = "\"\\/\b\f\n\r\t";
  int32_t high = 0;
  while (current() == 'u') {
    ++at_;
    const int32_t unit = code_unit();
    if (high != 0 && unit >= 0xdc00 && unit < 0xe000) {
      return append_utf8(out, 0x10000 + ((high - 0xd800) << 10) + (unit - 0xdc00));
    }
    if (high != 0) append_utf8(out, high);
    if (unit < 0xd800 || unit >= 0xdc00 || current() != '\\' || out.size() > kMaxString) return append_utf8(out, unit);
    high = unit;
    ++at_;
  }
  if (high != 0) append_utf8(out, high);
  const size_t which = kWritten.find(static_cast<char>(current()));
  if (which == std::string_view::npos) unexpected("an escape sequence");
  out += kMeant[which];
  ++at_;
}

std::string_view JsonScanner::number() {
  if (!at_number()) unexpected("a number");
  number_.clear();
  const auto take = [&](char one, char other) {
    const int c = current();
    if (c != one && c != other) return false;
    number_ += block_[at_++];
    return true;
  };
  const auto digits = [&] {
    if (!is_digit(current())) unexpected("a digit");
    while (is_digit(current()) && number_.size() <= kLongestNumber) number_ += block_[at_++];
  };
  take('-', '-');
  if (!take('0', '0')) digits();
  if (take('.', '.')) digits();
  if (take('e', 'E')) {
    take('+', '-');
    digits();
  }
  if (number_.size() > kLongestNumber) fail(fmt::format("a number of more than {} digits", kLongestNumber));
  return number_;
}

void JsonScanner::literal(std::string_view word) {
  for (const char letter : word) {
    if (current() != letter) unexpected(word);
    ++at_;
  }
}

void JsonScanner::skip() {
  switch (peek()) {
    case '{': return object([&](std::string_view /*key*/) { skip(); });
    case '[': return array([&] { skip(); });
    case '"': return string(skipped_);
    case 't': return literal("true");
    case 'f': return literal("false");
    case 'n': return literal("null");
    default:
      if (!at_number()) unexpected("a JSON value");
      number();
  }
}

}  // namespace temper::trace
