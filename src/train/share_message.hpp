#pragma once

#include <cstring>
#include <span>

#include "temper/core/error.hpp"
#include "temper/parallel/region.hpp"
#include "temper/parallel/world.hpp"

// A Share in a message, so that no rank has to work out another's. All ranks run the same build.
namespace temper {

inline void append_share(world::Bytes& message, const Share& share) {
  const auto bytes = std::as_bytes(std::span(&share, 1));
  message.insert(message.end(), bytes.begin(), bytes.end());
}

// Takes it off the front.
inline Share take_share(std::span<const std::byte>& message) {
  Share share;
  require(message.size() >= sizeof share, "a message of {} bytes holds no share", message.size());
  std::memcpy(&share, message.data(), sizeof share);
  message = message.subspan(sizeof share);
  return share;
}

}  // namespace temper
