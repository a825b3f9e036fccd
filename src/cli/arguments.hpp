#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "temper/config/config.hpp"

namespace temper::cli {

// A command's words. It takes its options out, then asks for the config or that nothing is left.
class Arguments {
 public:
  explicit Arguments(std::vector<std::string> words) : words_(std::move(words)) {}

  bool take_flag(std::string_view name);
  std::optional<std::string> take_option(std::string_view name);  // "--name value" or "--name=value"
  std::optional<std::string> take_first();

  std::vector<std::string> operands() const;  // the words left, of which none may be an option

  // The words left must be CONFIG [key=value ...].
  fs::path config_file() const;
  Config config() const;

  bool empty() const { return words_.empty(); }
  void expect_no_more() const;

 private:
  std::vector<std::string> words_;
};

}  // namespace temper::cli
