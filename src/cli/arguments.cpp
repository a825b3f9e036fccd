#include "src/cli/arguments.hpp"

#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper::cli {

bool Arguments::take_flag(std::string_view name) { return std::erase(words_, name) > 0; }

std::optional<std::string> Arguments::take_option(std::string_view name) {
  std::optional<std::string> value;
  for (auto word = words_.begin(); word != words_.end();) {
    if (*word == name) {
      if (word + 1 == words_.end()) throw InputError("{} needs a value", name);
      value = word[1];
      word = words_.erase(word, word + 2);
    } else if (word->starts_with(fmt::format("{}=", name))) {
      value = word->substr(name.size() + 1);
      word = words_.erase(word);
    } else {
      ++word;
    }
  }
  return value;
}

std::optional<std::string> Arguments::take_first() {
  if (words_.empty()) return std::nullopt;
  std::string first = std::move(words_.front());
  words_.erase(words_.begin());
  return first;
}

std::vector<std::string> Arguments::operands() const {
  for (const std::string& word : words_) {
    if (word.starts_with('-')) throw InputError("unknown option {}; see --help", quote(word));
  }
  return words_;
}

fs::path Arguments::config_file() const {
  for (const std::string& word : words_) {
    if (word.starts_with('-')) throw InputError("unknown option {}. Settings are key=value; see --help", quote(word));
  }
  if (words_.empty()) throw InputError("name a config file, such as configs/demo.toml; see --help");
  return words_.front();
}

Config Arguments::config() const {
  const fs::path file = config_file();
  return load_config(file, std::span(words_).subspan(1));
}

void Arguments::expect_no_more() const {
  if (!words_.empty()) throw InputError("unexpected argument {}; see --help", quote(words_.front()));
}

}  // namespace temper::cli
