#pragma once

#include <functional>
#include <optional>
#include <string>

#include "temper/config/config.hpp"

namespace temper {

// A run's output_dir, locked against other jobs while this object lives.
class RunFolder {
 public:
  // Whether config.output_dir holds this job, finished, so that there is nothing to do. Changes nothing.
  // Another job's folder is an InputError, unless config.overwrite.
  static bool holds_finished(const Config& config);

  // Takes config.output_dir, or else runs/<name>-N, and writes config.toml there.
  RunFolder(const Config& config, const std::string& name);

  const fs::path& path() const { return path_; }

  // `write` fills a new folder, which then becomes final/ in one step. Returns that path.
  fs::path publish(const std::function<void(const fs::path&)>& write) const;

 private:
  bool try_take(const fs::path& folder);
  void take_numbered(const Config& config, const std::string& name);

  fs::path path_;
  std::optional<File> lock_;
};

}  // namespace temper
