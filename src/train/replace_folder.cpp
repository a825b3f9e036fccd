#include "src/train/replace_folder.hpp"

#include <fcntl.h>

#include <cstdio>

namespace temper {

void replace_folder(const fs::path& target, const fs::path& whole) {
  sync_directory(whole);
  if (!fs::exists(fs::symlink_status(target))) {
    fs::rename(whole, target);
  } else if (renameat2(AT_FDCWD, whole.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) != 0) {
    // Network file systems cannot exchange.
    const fs::path aside = whole.string() + ".replaced";
    fs::remove_all(aside);
    fs::rename(target, aside);
    fs::rename(whole, target);
    fs::rename(aside, whole);
  }
  sync_directory(target.parent_path());
  fs::remove_all(whole);
}

}  // namespace temper
