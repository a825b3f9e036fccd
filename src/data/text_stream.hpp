#pragma once

#include <string>
#include <string_view>

#include "temper/core/file.hpp"

namespace temper {

// A text file as UTF-8 without a byte-order mark, a block at a time. UTF-16 is converted, all at once.
class TextStream {
 public:
  explicit TextStream(const fs::path& path);

  // The bytes that are read and not yet consumed. Empty only at the end of the file.
  std::string_view peek();
  void consume(size_t bytes) { consumed_ += bytes; }

 private:
  void read_block();

  File file_;
  std::string block_;
  size_t consumed_ = 0;
  bool ended_ = false;
};

}  // namespace temper
