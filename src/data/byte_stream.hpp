#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "temper/core/file.hpp"

namespace temper {

// The bytes of a file or pipe, a block at a time. Gzip is undone, and a cut or damaged one is an InputError.
class ByteStream {
 public:
  // `name` is what messages call it. Without `may_be_gzip`, a file that starts as gzip does is taken as it is.
  ByteStream(const fs::path& path, std::string name, bool may_be_gzip = true);
  ByteStream(ByteStream&&) noexcept;
  ~ByteStream();

  const std::string& name() const { return name_; }

  // The bytes that are read and not yet consumed: `at_least` so many, unless the file ends sooner.
  // Valid until the next peek.
  std::string_view peek(size_t at_least = 1);
  void consume(size_t bytes) { consumed_ += bytes; }

 private:
  class Gunzip;

  File file_;
  std::string name_;
  std::unique_ptr<Gunzip> gunzip_;
  std::string block_;
  size_t consumed_ = 0;
  bool ended_ = false;
};

}  // namespace temper
