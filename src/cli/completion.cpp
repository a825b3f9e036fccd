// Commands and options are read from what --help prints, and keys from their one list.
#include "src/cli/completion.hpp"

#include <algorithm>
#include <sstream>

#include "src/cli/commands.hpp"
#include "temper/config/catalog.hpp"
#include "temper/formats/presets.hpp"

namespace temper::cli {
namespace {

using Names = std::vector<std::string>;

struct Offer {
  std::string_view kind = "words";
  Names names;
};

Names split_at(char separator, std::string_view text) {
  Names parts;
  std::istringstream stream{std::string(text)};
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// "a|b" gives a and b, and anything else nothing.
Names alternatives_in(std::string_view text) {
  return text.find('|') == std::string_view::npos ? Names{} : split_at('|', text);
}

struct OptionHelp {
  std::string name;
  std::string value;  // such as "N", "FILE" or "cpu|cuda"; empty for a flag
};

// An option's line is "  --name VALUE  meaning". One that is indented further belongs to the action above it.
std::vector<OptionHelp> options_of(const Command& command, std::string_view action) {
  std::vector<OptionHelp> options{{"--help"}};
  std::string heading;
  for (const std::string& line : split_at('\n', command.details)) {
    const size_t indent = line.find_first_not_of(' ');
    if (indent == 0 || indent == std::string::npos) continue;
    const Names words = split_at(' ', line.substr(indent));
    if (indent == 2) heading = words[0];
    if (words[0].starts_with("--") && (indent == 2 || heading == action)) {
      options.push_back({words[0], words.size() > 1 ? words[1] : ""});
    }
  }
  return options;
}

Offer offer_option_values(const OptionHelp& option) {
  if (option.value == "FILE" || option.value == "DIR") return {"files"};
  return {.names = alternatives_in(option.value)};
}

Offer offer_key_values(std::string_view name, const std::string& typed) {
  if (name == "model.preset") return {.names = preset_names()};
  const std::vector<KeyOutline> keys = outline_keys();
  const auto key = std::ranges::find(keys, name, &KeyOutline::name);
  if (key == keys.end()) return {};
  if (key->is_path) return {"files"};
  Offer offer;
  const std::string earlier_items = typed.substr(0, typed.find_last_of("[,") + 1);
  for (const std::string& choice : key->choices) offer.names.push_back(earlier_items + choice);
  return offer;
}

Offer offer_keys() {
  Offer offer{"keys"};
  for (const KeyOutline& key : outline_keys()) offer.names.push_back(key.name + '=');
  return offer;
}

Offer offer_configs(std::string_view typed, Names beside = {}) {
  const std::string folder = typed.starts_with("configs/") ? "configs/" : "";
  for (const std::string& name : shipped_configs()) beside.push_back(folder + name);
  return {"configs", std::move(beside)};
}

// `before` follow the command's name. `typed` is cut down to the part that the offer replaces.
Offer offer_arguments(const Command& command, std::span<const std::string> before, std::string& typed) {
  const std::vector<OptionHelp> options = options_of(command, before.empty() ? "" : before.front());
  const auto with_value = [&](std::string_view name) -> const OptionHelp* {
    const auto option = std::ranges::find(options, name, &OptionHelp::name);
    return option == options.end() || option->value.empty() ? nullptr : &*option;
  };
  int operands = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    if (const OptionHelp* option = with_value(before[i])) {
      if (++i == before.size()) return offer_option_values(*option);
    } else if (!before[i].starts_with('-')) {
      ++operands;
    }
  }

  if (const size_t equals = typed.find('='); equals != std::string::npos) {
    const std::string name = typed.substr(0, equals);
    typed.erase(0, equals + 1);
    const OptionHelp* option = with_value(name);
    return option != nullptr ? offer_option_values(*option) : offer_key_values(name, typed);
  }
  if (!typed.starts_with('-')) {
    const Names usage = split_at(' ', command.usage);
    const Names actions = usage.size() > 1 ? alternatives_in(usage[1]) : Names{};
    if (operands == 0 && !actions.empty()) return {.names = actions};
    if (std::ranges::count(usage, "CONFIG") > 0) return operands == 0 ? offer_configs(typed) : offer_keys();
    if (std::ranges::count(usage, "PATH") > 0) return {"files"};
  }
  Offer offer;
  for (const OptionHelp& option : options) offer.names.push_back(option.name);
  return offer;
}

Offer offer_after(std::span<const std::string> before, std::string& typed) {
  Names commands;
  for (const Command* command : kCommands) {
    if (command == &kTrainCommand) continue;
    if (!before.empty() && before.front() == command->name) return offer_arguments(*command, before.subspan(1), typed);
    commands.emplace_back(command->name);
  }
  if (before.empty()) {
    if (typed.starts_with('-')) return {.names = {"--help", "--version"}};
    commands.emplace_back("help");
    return offer_configs(typed, std::move(commands));
  }
  if (before.front() == "help") return {.names = before.size() == 1 ? commands : Names{}};
  return offer_arguments(kTrainCommand, before, typed);
}

}  // namespace

std::string complete(std::span<const std::string> words) {
  std::string typed = words.empty() ? "" : words.back();
  const Offer offer = offer_after(words.empty() ? words : words.first(words.size() - 1), typed);
  std::string lines = std::string(offer.kind) + '\n';
  for (const std::string& name : offer.names) {
    if (name.starts_with(typed)) lines += name + '\n';
  }
  return lines;
}

}  // namespace temper::cli
