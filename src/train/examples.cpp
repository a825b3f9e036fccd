#include "temper/train/examples.hpp"

#include "temper/core/log.hpp"
#include "temper/core/text.hpp"

namespace temper {

std::unique_ptr<Dataset> load_examples(const Config& config, const BaseModel& model) {
  std::optional<Tokenizer> tokenizer;
  const auto get_tokenizer = [&]() -> const Tokenizer& {
    if (!model.files) {
      throw InputError(
          "model.preset = {} has no tokenizer for the text in {}. Set model.path, or dataset.format = "
          "synthetic",
          config.model.preset, config.dataset.path);
    }
    return tokenizer ? *tokenizer : tokenizer.emplace(*model.files);
  };
  const int64_t limit = sequence_limit(config, model.config);
  LoadedDataset loaded =
      load_dataset({config.dataset, limit, model.config.vocabulary, config.seed, thread_count(config), get_tokenizer});

  log::info("data     {} examples", format_count(loaded.examples->size()));
  if (loaded.cut_rows > 0) log::warn("{} of the rows were cut to max_seq_len = {}", loaded.cut_rows, limit);
  if (loaded.dropped_rows > 0) log::warn("{} of the rows had no token to learn and were dropped", loaded.dropped_rows);
  return std::move(loaded.examples);
}

void warn_of_untrained_tokens(const Config& /*config*/, const BaseModel& /*model*/, const Dataset& /*dataset*/,
                              const StoredTensors& /*weights*/) {}

}  // namespace temper
