#pragma once

#include <fmt/core.h>

#include "temper/core/text.hpp"
#include "test/support/support.hpp"

namespace temper::testing {

// A folder of shell scripts that comes first on PATH. In them, $here is that folder.
class StandIns {
 public:
  StandIns() { folder_.write("calls", ""); }

  std::string add(const std::string& name, std::string_view script) const {
    const fs::path file = folder_.write(name, fmt::format("#!/bin/sh\nhere=$(dirname \"$0\")\n{}\n", script));
    fs::permissions(file, fs::perms::owner_all);
    return file;
  }

  ProgramResult run(std::vector<std::string> command) const {
    const std::string path = fmt::format("PATH={}:{}", folder_.path().string(), environment("PATH").value_or(""));
    command.insert(command.begin(), {"env", "-u", "MAKEFLAGS", "-u", "INSTALL_PACKAGES", path});
    return run_program(command);
  }

  std::string path(const std::string& name) const { return folder_ / name; }
  std::string calls() const { return read_file(folder_ / "calls"); }

 private:
  TempDir folder_;
};

}  // namespace temper::testing
