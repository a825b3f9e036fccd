#include "temper/formats/companion_files.hpp"
#include "test/support/support.hpp"

namespace temper {

TEST_CASE("repository: a folder's files are found and listed") {
  const testing::TempDir home;
  for (const char* file : {"m/b.json", "m/a/z.json", "m/.git/config"}) home.write(file, "");
  const testing::ScopedEnvironment variable("HOME", home.path().string());
  const auto folder = open_repository("~/m", RepositoryKind::model, "model.path");
  CHECK(folder->name() == "~/m");
  CHECK(folder->list() == std::vector<std::string>{"a/z.json", "b.json"});
  CHECK(folder->get("a/z.json") == home / "m/a/z.json");
  CHECK(!folder->find("a"));
  testing::check_input_error([&] { folder->get("c.json"); }, {"~/m: there is no c.json"});
  testing::check_input_error([&] { folder->find("../m/b.json"); }, {"not a name inside"});
}

TEST_CASE("repository: a folder with no config.json says what it is instead") {
  const std::pair<const char*, const char*> cases[] = {{"adapter_config.json", "lora.init_from"},
                                                       {"params.json", "Meta's original layout"},
                                                       {"llama.Q4_K_M.gguf", "does not read GGUF"},
                                                       {"final/config.json", "there is one in \"final\""}};
  for (const auto& row : cases) {
    const testing::TempDir folder;
    folder.write(row.first, "");
    const auto model = open_repository(folder.path(), RepositoryKind::model, "model.path");
    testing::check_input_error([&] { model->get("config.json"); }, {row.second});
  }
}

TEST_CASE("repository: the tokenizer, templates and generation files travel with a model") {
  const testing::TempDir model;
  const std::vector<std::string> travelling{"additional_chat_templates/rag.jinja",
                                            "additional_chat_templates/tool_use.jinja", "chat_template.jinja",
                                            "tokenizer.json"};
  for (const std::string& file : travelling) model.write(file, file);
  for (const char* file : {"vocab.json", "config.json", "additional_chat_templates/notes.txt"}) model.write(file, "");
  const auto open = [](const testing::TempDir& folder) {
    return open_repository(folder.path(), RepositoryKind::model, "model.path");
  };
  CompanionFiles companions(*open(model));

  const testing::TempDir copy;
  companions.write(copy.path());
  REQUIRE(open(copy)->list() == travelling);
  for (const std::string& file : travelling) CHECK(read_file(copy / file) == file);

  const testing::TempDir replaced;
  companions.replace_chat_templates("mine");
  companions.write(replaced.path());
  CHECK(open(replaced)->list() == std::vector<std::string>{"chat_template.jinja", "tokenizer.json"});
  CHECK(read_file(replaced / "chat_template.jinja") == "mine");
}

}  // namespace temper
