#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace temper {

std::string format_bytes(int64_t bytes);      // "12.6 GiB"
std::string format_count(int64_t count);      // "134,515,008"
std::string format_duration(double seconds);  // "1:05", "2:03:09"

// Users' text for a message: in double quotes, control characters and broken UTF-8 escaped, cut if long.
std::string quote(std::string_view text);

// The text with control characters and broken UTF-8 escaped, so that it cannot steer a terminal. Newlines stay.
std::string printable(std::string_view text);

// ASCII letters only.
std::string lowercase(std::string_view text);

// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

// The variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

// Whether the variable is 1, on, yes or true, in any letter case. This is how huggingface_hub reads its own.
bool environment_flag(const char* name);

// For our own variables: a value that is none of those, nor 0, off, no or false, is an InputError.
bool environment_switch(const char* name, bool if_unset = false);

}  // namespace temper
