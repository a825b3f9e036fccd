#include <fmt/core.h>

#include "src/cli/commands.hpp"

namespace temper::cli {
namespace {

int run_config(Arguments& arguments) {
  if (arguments.take_flag("--keys")) {
    const KeyListStyle style = arguments.take_flag("--markdown") ? KeyListStyle::markdown : KeyListStyle::text;
    if (!arguments.empty()) arguments.config();  // the list is the same for any config, but a bad one is an error
    fmt::print("{}", list_keys(style));
  } else {
    fmt::print("{}", to_toml(arguments.config()));
  }
  return 0;
}

}  // namespace

const Command kConfigCommand{"config", "config CONFIG [key=value ...]", "print the resolved config as TOML",
                             R"(Options:
  --keys      list every key with its type, default and meaning; needs no CONFIG
  --markdown  with --keys: as a Markdown table

Example:
  ./train config configs/llama2_7b_lora.toml lora.rank=16 > mine.toml
)",
                             run_config};

}  // namespace temper::cli
