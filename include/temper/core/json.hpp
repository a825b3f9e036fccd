#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "temper/core/file.hpp"

// Parsing and printing are compiled once, here: they are the slow part of the library to build.
namespace temper {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 128;

// Throws an InputError that starts "origin:line:column" and shows the text there. Text starts at `first_line` and
// `first_column` of its file. Refuses nesting beyond kMaxJsonDepth.
Json parse_json(std::string_view text, std::string_view origin, int64_t first_line = 1, int64_t first_column = 1);

Json read_json_file(const fs::path& path);

// On one line, or with `indent` spaces a level. Non-finite numbers become null.
std::string dump_json(const Json& value, int indent = -1);

// Indented and with a final newline, as Python's libraries write them.
void write_json_file(const fs::path& path, const Json& value);

// A value for a message: its JSON text, cut if long.
std::string describe_json(const Json& value);

}  // namespace temper
