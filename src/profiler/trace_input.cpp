#include "src/profiler/trace_input.hpp"

#include <zlib.h>

#include <utility>

#include "temper/core/error.hpp"
#include "temper/core/numeric.hpp"

namespace temper::trace {
namespace {

constexpr size_t kBlockBytes = 64 * kKiB;
constexpr int kGzipWindow = 16 + MAX_WBITS;

}  // namespace

Input::Input(Read read, std::string origin)
    : read_(std::move(read)), origin_(std::move(origin)), stored_(kBlockBytes, '\0') {
  refill();
  if (!unread_.starts_with("\x1f\x8b")) return;
  inflated_.resize(kBlockBytes);
  gzip_ = std::make_unique<z_stream>();
  if (inflateInit2(gzip_.get(), kGzipWindow) != Z_OK) throw std::bad_alloc();
}

Input::~Input() {
  if (gzip_) inflateEnd(gzip_.get());
}

// Fills the block even from a pipe, so that the first one shows what kind of file this is.
void Input::refill() {
  size_t filled = 0;
  while (filled < stored_.size()) {
    const size_t count = read_(std::span(stored_).subspan(filled));
    if (count == 0) break;
    filled += count;
  }
  unread_ = std::string_view(stored_).substr(0, filled);
  stored_total_ += std::ssize(unread_);
}

std::string_view Input::next() {
  if (gzip_) return inflate_block();
  if (unread_.empty()) refill();
  return std::exchange(unread_, {});
}

std::string_view Input::inflate_block() {
  z_stream& z = *gzip_;
  z.next_out = reinterpret_cast<Bytef*>(inflated_.data());
  z.avail_out = inflated_.size();
  while (z.avail_out == inflated_.size()) {
    if (unread_.empty()) refill();
    if (unread_.empty() && !inside_member_) break;
    z.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(unread_.data()));
    z.avail_in = unread_.size();
    const int status = inflate(&z, Z_NO_FLUSH);
    unread_.remove_prefix(unread_.size() - z.avail_in);
    const int64_t at = stored_total_ - std::ssize(unread_);
    if (status == Z_BUF_ERROR)
      throw InputError("{}: the file is cut short: its gzip data ends at byte {}", origin_, at);
    if (status != Z_OK && status != Z_STREAM_END) {
      throw InputError("{}: broken gzip data before byte {}: {}", origin_, at,
                       z.msg != nullptr ? z.msg : zError(status));
    }
    inside_member_ = status == Z_OK;
    if (!inside_member_) inflateReset(&z);  // another member may follow
  }
  return std::string_view(inflated_).substr(0, inflated_.size() - z.avail_out);
}

}  // namespace temper::trace
