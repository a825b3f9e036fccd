#include "kernels/cuda/library_path.hpp"

#include <fmt/ranges.h>

#include "temper/core/log.hpp"

namespace temper::cuda {

void LibraryPath::pass_over(const std::string& kind) {
  if (choice_ == PathChoice::library) throw RunError("{} must use its library, which does not serve {}", op_, kind);
  passed_over_.insert(kind);
}

void LibraryPath::give_way(const LibraryError& error) {
  if (choice_ == PathChoice::library) throw RunError("{} must use its library, but {}", op_, error.what());
  if (!fallback_reason_.empty()) return;
  fallback_reason_ = error.what();
  log::warn("{} uses the slower portable kernel{}: {}", op_, library_.empty() ? "" : " for some calls",
            fallback_reason_);
}

PathInUse LibraryPath::in_use() const {
  std::set<std::string> kinds = passed_over_;
  if (!library_.empty() && !fallback_reason_.empty()) kinds.insert("what the library refused");
  if (kinds.empty()) return {op_, library_.empty() ? "portable kernel" : library_, fallback_reason_};
  const std::string portable = fmt::format("portable kernel for {}", fmt::join(kinds, ", "));
  return {op_, has_served_ ? library_ + "; " + portable : portable, fallback_reason_};
}

}  // namespace temper::cuda
