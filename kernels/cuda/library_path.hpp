#pragma once

#include <set>
#include <string>

#include "kernels/cuda/shared_library.hpp"
#include "temper/cuda/backend.hpp"

namespace temper::cuda {

// The record of which calls of an op went to its library, and the one place where PathChoice is enforced.
class LibraryPath {
 public:
  LibraryPath(std::string op, PathChoice choice) : op_(std::move(op)), choice_(choice) {}

  // The library passed its self-check.
  void opened(std::string library) { library_ = std::move(library); }
  void served() { has_served_ = true; }

  // The portable kernel takes over, by design, for `kind` of call ("fp32"). No warning.
  void pass_over(const std::string& kind);

  // The portable kernel takes over where the library should have served. The first time, warns.
  void give_way(const LibraryError& error);

  PathInUse in_use() const;

 private:
  std::string op_;
  PathChoice choice_;
  std::string library_;
  bool has_served_ = false;
  std::set<std::string> passed_over_;
  std::string fallback_reason_;
};

}  // namespace temper::cuda
