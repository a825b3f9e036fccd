#include "src/data/row_source.hpp"

#include <algorithm>
#include <array>

#include "src/data/json_rows.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

struct UnreadableKind {
  std::string_view name;
  std::string_view extension;
  std::string_view magic;    // the file's first bytes; empty for text
  std::string_view command;  // {} is the file
};

constexpr std::array<UnreadableKind, 10> kUnreadableKinds{{
    {"Parquet", ".parquet", "PAR1",
     R"sh(python -c "import datasets; datasets.Dataset.from_parquet('{}').to_json('train.jsonl')")sh"},
    {"Arrow", ".arrow", "\xff\xff\xff\xff",
     R"sh(python -c "import datasets; datasets.Dataset.from_file('{}').to_json('train.jsonl')")sh"},
    {"CSV", ".csv", "",
     R"sh(python -c "import csv, json; [print(json.dumps(r)) for r in csv.DictReader(open('{}', newline='', encoding='utf-8-sig'))]" > train.jsonl)sh"},
    {"TSV", ".tsv", "",
     R"sh(python -c "import csv, json; [print(json.dumps(r)) for r in csv.DictReader(open('{}', newline='', encoding='utf-8-sig'), delimiter='\t')]" > train.jsonl)sh"},
    {"Excel", ".xlsx", "",
     R"sh(python -c "import pandas; pandas.read_excel('{}', dtype=str).to_json('train.jsonl', orient='records', lines=True)")sh"},
    {"gzip", ".gz", "\x1f\x8b", "gzip -dc '{}' > train.jsonl"},
    {"zstd", ".zst", "\x28\xb5\x2f\xfd", "zstd -dc '{}' > train.jsonl"},
    {"xz", ".xz", "\xfd\x37zXZ", "xz -dc '{}' > train.jsonl"},
    {"bzip2", ".bz2", "BZh", "bzip2 -dc '{}' > train.jsonl"},
    {"zip", ".zip", "PK\x03\x04", "unzip '{}'"},
}};

[[noreturn]] void refuse_kind(const UnreadableKind& kind, const std::string& name) {
  throw InputError("{}: {} files are not supported yet, only JSON and JSON Lines. To convert it: {}", name, kind.name,
                   fmt::format(fmt::runtime(kind.command), name));
}

const UnreadableKind* unreadable_by_extension(const std::string& name) {
  const std::string extension = lowercase(fs::path(name).extension().string());
  const auto* kind = std::ranges::find(kUnreadableKinds, extension, &UnreadableKind::extension);
  return kind != kUnreadableKinds.end() ? kind : nullptr;
}

}  // namespace

void check_readable_extension(const std::string& name) {
  if (const UnreadableKind* kind = unreadable_by_extension(name)) refuse_kind(*kind, name);
}

bool has_readable_extension(const std::string& name) {
  const std::string extension = lowercase(fs::path(name).extension().string());
  return extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
}

bool has_data_extension(const std::string& name) {
  return has_readable_extension(name) || unreadable_by_extension(name) != nullptr;
}

std::unique_ptr<RowSource> open_rows(const fs::path& path, const std::string& name, TokenRowShape /*token_rows*/) {
  TextStream stream(path);
  const std::string_view head = stream.peek();
  const size_t first = head.find_first_not_of(" \t\r\n");
  if (head.substr(0, 2).find('\0') != std::string_view::npos) {
    throw InputError("{}: the file is binary, or UTF-16 without a byte-order mark; save it as UTF-8", name);
  }
  if (first == std::string_view::npos || head[first] == '{' || head[first] == '[') {
    return open_json_rows(std::move(stream), name);
  }
  check_readable_extension(name);
  for (const UnreadableKind& kind : kUnreadableKinds) {
    if (!kind.magic.empty() && head.starts_with(kind.magic)) refuse_kind(kind, name);
  }
  if (head.starts_with("version https://git-lfs")) {
    throw InputError("{}: this is a Git LFS pointer, not the data; run `git lfs pull` in its folder", name);
  }
  const std::string_view rest = head.substr(first);
  throw InputError("{}:{}: expected a JSON array or one JSON object a line, not {}", name,
                   1 + std::ranges::count(head.substr(0, first), '\n'),
                   quote(rest.substr(0, rest.find_first_of("\r\n"))));
}

}  // namespace temper
