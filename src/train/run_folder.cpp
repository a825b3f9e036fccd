#include "temper/train/run_folder.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <set>

#include "temper/core/error.hpp"
#include "temper/core/log.hpp"

namespace temper {
namespace {

constexpr const char* kConfigFile = "config.toml";
constexpr const char* kFinalFolder = "final";
// An overwriting run leaves the earlier final/ in place until its own is whole. This file says so meanwhile.
constexpr const char* kStaleMarker = "final-is-from-an-earlier-run";

bool is_finished(const fs::path& folder) {
  return fs::exists(fs::symlink_status(folder / kFinalFolder)) && !fs::exists(folder / kStaleMarker);
}

bool holds_a_run(const fs::path& folder) {
  return fs::exists(folder / kConfigFile) || fs::exists(folder / "metrics.jsonl") || is_finished(folder);
}

// How the run in `folder` differs from this job. Empty if it is this job.
std::string difference_from(const fs::path& folder, const Config& config) {
  if (!fs::exists(folder / kConfigFile)) return "it has results but no config.toml";
  try {
    const auto differences = job_differences(load_config(folder / kConfigFile, {}), config);
    if (differences.empty()) return {};
    const auto& [key, theirs, ours] = differences.front();
    return fmt::format("its {} is {}, not {}", key, theirs, ours);
  } catch (const InputError& error) {
    return error.what();
  }
}

// The N of each runs/<name>-N, highest first.
std::set<int64_t, std::greater<>> run_numbers(const std::string& name) {
  std::set<int64_t, std::greater<>> numbers;
  std::error_code no_runs_yet;
  for (const fs::directory_entry& entry : fs::directory_iterator("runs", no_runs_yet)) {
    const std::string folder = entry.path().filename();
    int32_t number = 0;
    std::from_chars(folder.data() + folder.rfind('-') + 1, folder.data() + folder.size(), number);
    if (number > 0 && folder == fmt::format("{}-{}", name, number)) numbers.insert(number);
  }
  return numbers;
}

// Afterwards `from`, if it exists, holds what `to` did.
void swap_in(const fs::path& from, const fs::path& to) {
  if (!fs::exists(fs::symlink_status(to))) {
    fs::rename(from, to);
  } else if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) != 0) {
    // Network file systems cannot exchange.
    const fs::path aside = to.string() + ".replaced";
    fs::remove_all(aside);
    fs::rename(to, aside);
    fs::rename(from, to);
    fs::rename(aside, from);
  }
}

}  // namespace

bool RunFolder::holds_finished(const Config& config) {
  const fs::path folder = config.output_dir;
  if (folder.empty()) return false;
  fs::path existing = fs::absolute(folder);
  for (std::error_code unreadable; !fs::exists(existing, unreadable);) existing = existing.parent_path();
  if (!fs::is_directory(existing)) {
    throw InputError("output_dir = {}: {} is not a folder", folder.string(), existing.string());
  }
  if (!config.overwrite && existing == fs::absolute(folder) && holds_a_run(folder)) {
    if (const std::string difference = difference_from(folder, config); !difference.empty()) {
      throw InputError(
          "output_dir = {} holds another job ({}). Name another folder, or set overwrite=true to replace it",
          folder.string(), difference);
    }
    if (is_finished(folder)) return true;
  }
  if (access(existing.c_str(), W_OK) != 0) {
    throw InputError("output_dir = {}: cannot write to {}: {}", folder.string(), existing.string(),
                     std::strerror(errno));
  }
  return false;
}

RunFolder::RunFolder(const Config& config, const std::string& name) {
  if (config.output_dir.empty()) {
    take_numbered(config, name);
  } else if (!try_take(config.output_dir)) {
    throw InputError("output_dir = {} is in use by a running job", config.output_dir);
  } else if (holds_finished(config)) {
    throw InputError("output_dir = {}: another process finished this job meanwhile", config.output_dir);
  }

  if (is_finished(path_)) {
    write_file(path_ / kStaleMarker, "The run in config.toml has not finished. It replaces final/ when it does.\n");
  } else if (fs::exists(path_ / "metrics.jsonl")) {
    log::info("{} holds an unfinished run, which starts again from step 1", path_.string());
  }
  // A config.toml of this same job may be the user's own, comments and all.
  if (difference_from(path_, config).empty()) return;
  Config resolved = config;
  resolved.output_dir = path_;
  resolved.overwrite = false;  // that was permission for one run
  write_file(path_ / kConfigFile, to_toml(resolved));
}

bool RunFolder::try_take(const fs::path& folder) {
  make_directories(folder);
  path_ = folder;
  lock_ = File::append(folder / ".lock");
  return lock_->lock(/*wait=*/false);
}

void RunFolder::take_numbered(const Config& config, const std::string& name) {
  const auto numbered = [&](int64_t number) { return fs::path("runs") / fmt::format("{}-{}", name, number); };
  const auto numbers = run_numbers(name);
  for (const int64_t number : numbers) {
    const fs::path folder = numbered(number);
    if (fs::exists(folder / kFinalFolder) || !difference_from(folder, config).empty()) continue;
    if (try_take(folder) && !is_finished(folder)) return;
  }
  // Another process may be taking the same number.
  int64_t number = numbers.empty() ? 1 : *numbers.begin() + 1;
  while (!try_take(numbered(number)) || holds_a_run(path_)) ++number;
}

fs::path RunFolder::publish(const std::function<void(const fs::path&)>& write) const {
  const fs::path partial = path_ / "final.partial";
  fs::path final_folder = path_ / kFinalFolder;
  fs::remove_all(partial);
  make_directories(partial);
  try {
    write(partial);
  } catch (...) {
    fs::remove_all(partial);
    throw;
  }
  sync_directory(partial);
  swap_in(partial, final_folder);
  fs::remove(path_ / kStaleMarker);
  sync_directory(path_);
  fs::remove_all(partial);
  return final_folder;
}

}  // namespace temper
