#pragma once

#include <string>
#include <string_view>

#include "src/profiler/trace_input.hpp"
#include "temper/core/numeric.hpp"

namespace temper::trace {

// Reads JSON of any length in fixed memory: the caller asks for each value in turn, or skips it. A library's SAX parser
// would hold a string of any size, and could not hand a value on as it was written.
// Every refusal is an InputError that starts "origin:line:column".
class JsonScanner {
 public:
  static constexpr int kMaxDepth = 64;
  static constexpr size_t kMaxString = 4 * kMiB;
  static constexpr size_t kMaxRaw = 16 * kMiB;
  static constexpr int kEnd = -1;

  explicit JsonScanner(Input& input);

  int peek();  // the first byte of what comes next, or kEnd
  bool at_number();

  // Calls member(key) for each member, which must read or skip the value.
  template <class Member>
  void object(Member member) {
    std::string key;
    for (bool more = open('{', '}'); more; more = go_on('}')) {
      string(key);
      expect(':');
      member(std::string_view(key));
    }
  }
  template <class Element>
  void array(Element element) {
    for (bool more = open('[', ']'); more; more = go_on(']')) element();
  }
  void string(std::string& out);
  std::string_view number();  // its text, valid until the next number
  void skip();

  // Appends to `out` the text of the value that read() consumes.
  template <class Read>
  void copy(std::string& out, Read read) {
    peek();
    copy_ = &out;
    copied_to_ = at_;
    read();
    flush_copy();
    copy_ = nullptr;
  }

  int64_t line() const { return line_; }
  int64_t column() const { return block_offset_ + static_cast<int64_t>(at_) - line_offset_ + 1; }
  [[noreturn]] void fail(std::string_view problem) const;
  [[noreturn]] void unexpected(std::string_view wanted);

 private:
  int current() { return at_ < block_.size() || refill() ? static_cast<uint8_t>(block_[at_]) : kEnd; }
  bool refill();
  void flush_copy();
  void expect(char wanted);
  void literal(std::string_view word);
  bool open(char opening, char closing);
  bool go_on(char closing);
  void escape(std::string& out);
  int32_t code_unit();

  Input& input_;
  std::string_view block_;
  size_t at_ = 0;
  int64_t block_offset_ = 0;
  int64_t line_ = 1;
  int64_t line_offset_ = 0;
  int depth_ = 0;
  std::string number_;
  std::string skipped_;
  std::string* copy_ = nullptr;
  size_t copied_to_ = 0;
};

}  // namespace temper::trace
