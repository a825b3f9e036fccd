#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct z_stream_s;

namespace temper::trace {

// A trace's text, a block at a time. Gzip is told by its first bytes, whatever the file is called.
class Input {
 public:
  using Read = std::function<size_t(std::span<char>)>;  // returns how many bytes it gave; 0 at the end

  Input(Read read, std::string origin);
  ~Input();

  const std::string& origin() const { return origin_; }
  std::string_view next();  // valid until the next call; empty at the end

 private:
  void refill();
  std::string_view inflate_block();

  Read read_;
  std::string origin_;
  std::string stored_;       // as in the file
  std::string_view unread_;  // of stored_
  int64_t stored_total_ = 0;
  std::unique_ptr<z_stream_s> gzip_;
  std::string inflated_;
  bool inside_member_ = false;
};

}  // namespace temper::trace
