#include <fmt/ranges.h>

#include "src/cli/commands.hpp"
#include "temper/train/examples.hpp"

namespace temper::cli {
namespace {

int run_tokenize(Arguments& arguments) {
  const Config config = arguments.config();
  const std::unique_ptr<Dataset> dataset = load_examples(config, open_base_model(config));
  Example example;
  for (int64_t i = 0; i < dataset->size(); ++i) {
    dataset->read(i, example);
    fmt::print("{{\"input_ids\": [{}], \"labels\": [{}]}}\n", fmt::join(example.ids, ", "),
               fmt::join(example.labels, ", "));
  }
  return 0;
}

}  // namespace

const Command kTokenizeCommand{"tokenize", "tokenize CONFIG [key=value ...]", "print each example as the model gets it",
                               R"(Prints one {"input_ids": [...], "labels": [...]} a line, in file order. Labels are
unshifted, with -100 for no loss. The output is itself a data set, in the tokens format.

Example:
  ./train tokenize configs/demo.toml | head -n 1
)",
                               run_tokenize};

}  // namespace temper::cli
