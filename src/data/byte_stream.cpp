#include "src/data/byte_stream.hpp"

#include <zlib.h>

#include <algorithm>
#include <utility>

#include "temper/core/error.hpp"
#include "temper/core/numeric.hpp"

namespace temper {
namespace {

constexpr size_t kReadBytes = 256 * kKiB;

}  // namespace

// Inflates member after member, as `cat a.gz b.gz`, pigz and bgzip write them.
class ByteStream::Gunzip {
 public:
  explicit Gunzip(std::string first_block) : input_(std::move(first_block)) {
    constexpr int kGzipWrapper = 16;
    if (inflateInit2(&zlib_, MAX_WBITS + kGzipWrapper) != Z_OK) throw RunError("zlib cannot start");
    offer_input();
  }
  Gunzip(const Gunzip&) = delete;
  Gunzip& operator=(const Gunzip&) = delete;
  ~Gunzip() { inflateEnd(&zlib_); }

  // Returns how many bytes it wrote; 0 at the end.
  int64_t read_some(File& file, const std::string& name, std::span<char> out) {
    zlib_.next_out = reinterpret_cast<Bytef*>(out.data());
    zlib_.avail_out = out.size();
    while (zlib_.avail_out == out.size()) {
      if (zlib_.avail_in == 0) {
        input_.resize(kReadBytes);
        input_.resize(file.read_some(input_));
        offer_input();
        if (input_.empty() && !in_member_) return 0;
      }
      if (!in_member_ && *zlib_.next_in == 0) {  // padding, as on a tape
        ++zlib_.next_in;
        --zlib_.avail_in;
      } else {
        inflate_some(name);
      }
    }
    return std::ssize(out) - zlib_.avail_out;
  }

 private:
  void offer_input() {
    zlib_.next_in = reinterpret_cast<Bytef*>(input_.data());
    zlib_.avail_in = input_.size();
  }

  void inflate_some(const std::string& name) {
    const int status = inflate(&zlib_, Z_NO_FLUSH);
    if (status == Z_BUF_ERROR) throw InputError("{}: the gzip file is cut short; copy or download it again", name);
    if (status != Z_OK && status != Z_STREAM_END) {
      throw InputError("{}: the gzip file is damaged: {}", name, zlib_.msg != nullptr ? zlib_.msg : zError(status));
    }
    in_member_ = status == Z_OK;
    if (!in_member_) inflateReset(&zlib_);
  }

  z_stream zlib_{};
  std::string input_;
  bool in_member_ = true;
};

ByteStream::ByteStream(const fs::path& path, std::string name, bool may_be_gzip)
    : file_(File::open(path)), name_(std::move(name)) {
  if (may_be_gzip && peek(2).starts_with("\x1f\x8b")) {
    gunzip_ = std::make_unique<Gunzip>(std::exchange(block_, {}));
    ended_ = false;
  }
}

ByteStream::ByteStream(ByteStream&&) noexcept = default;
ByteStream::~ByteStream() = default;

std::string_view ByteStream::peek(size_t at_least) {
  if (block_.size() - consumed_ < at_least && !ended_) {
    block_.erase(0, std::exchange(consumed_, 0));
    size_t filled = block_.size();
    block_.resize(std::max(at_least, kReadBytes));
    while (filled < at_least && !ended_) {
      const std::span<char> room = std::span(block_).subspan(filled);
      const int64_t count = gunzip_ ? gunzip_->read_some(file_, name_, room) : file_.read_some(room);
      filled += count;
      ended_ = count == 0;
    }
    block_.resize(filled);
  }
  return std::string_view(block_).substr(consumed_);
}

}  // namespace temper
