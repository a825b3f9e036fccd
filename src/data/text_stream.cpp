#include "src/data/text_stream.hpp"

#include "temper/core/error.hpp"
#include "temper/core/numeric.hpp"

namespace temper {

TextStream::TextStream(const fs::path& path) : file_(File::open(path)) {
  using namespace std::string_view_literals;
  read_block();
  if (block_.starts_with("\xff\xfe\0\0"sv) || block_.starts_with("\0\0\xfe\xff"sv)) {
    throw InputError("{}: the file is in UTF-32; save it as UTF-8", path.string());
  }
  if (block_.starts_with("\xff\xfe") || block_.starts_with("\xfe\xff")) {
    if (!fs::is_regular_file(path))
      throw InputError("{}: UTF-16 cannot be read from a pipe; send UTF-8", path.string());
    block_ = read_text_file(path);
    ended_ = true;
  } else if (block_.starts_with("\xef\xbb\xbf")) {
    consumed_ = 3;
  }
}

std::string_view TextStream::peek() {
  if (consumed_ == block_.size() && !ended_) read_block();
  return std::string_view(block_).substr(consumed_);
}

// Fills the block even from a pipe, so that the first one shows what kind of file this is.
void TextStream::read_block() {
  block_.resize(256 * kKiB);
  size_t filled = 0;
  while (filled < block_.size() && !ended_) {
    const int64_t count = file_.read_some(std::span(block_).subspan(filled));
    filled += count;
    ended_ = count == 0;
  }
  block_.resize(filled);
  consumed_ = 0;
}

}  // namespace temper
