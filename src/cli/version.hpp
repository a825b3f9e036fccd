#pragma once

namespace temper::cli {

// The commit, and a line for each back end and each library whose support is decided by the build.
void print_version();

}  // namespace temper::cli
