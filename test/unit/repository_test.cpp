#include "temper/formats/hf_model.hpp"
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

TEST_CASE("repository: the tokenizer and generation files travel with a model") {
  const testing::TempDir folder;
  for (const char* file : {"tokenizer.json", "vocab.json", "chat_template.jinja", "config.json"})
    folder.write(file, "");
  CHECK(fetch_companion_files(*open_repository(folder.path(), RepositoryKind::model, "model.path")) ==
        std::vector{folder / "tokenizer.json", folder / "chat_template.jinja"});
}

}  // namespace temper
