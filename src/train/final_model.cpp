#include "src/train/final_model.hpp"

#include "temper/core/log.hpp"
#include "temper/core/text.hpp"
#include "temper/data/chat_template.hpp"
#include "temper/formats/hf_model.hpp"
#include "temper/train/weights.hpp"

namespace temper {
namespace {

WeightSet trained_set(const Llama& model) { return model.spec().lora ? WeightSet::adapters : WeightSet::base; }

std::vector<TensorSpec> trained_tensors(const Llama& model) {
  return tensors_to_save(model.store(), trained_set(model));
}

}  // namespace

FinalModel::FinalModel(const Config& config, const BaseModel& base) {
  const std::string& setting = config.dataset.chat_template;
  if (!setting.empty() && setting != "model")
    chat_template_ = find_chat_template(base.files.get(), setting).value().text;
  if (!base.files) return;
  const std::string& name = base.files->name();
  base_name_ = fs::is_directory(name) ? fs::absolute(name).lexically_normal().string() : name;
  base_config_ = base.files->get("config.json");
  companions_ = fetch_companion_files(*base.files);
}

void FinalModel::check_room(const fs::path& folder, const Config& config, int64_t steps, Engine& engine) {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : trained_tensors(engine.model())) bytes += tensor.bytes();
  const int64_t moment_size = config.optimizer.state_dtype == StateDType::fp32 ? 4 : 2;
  const int64_t checkpoint_bytes = bytes + 2 * moment_size * engine.model().store().trainable_elements();
  const int64_t every = config.checkpoint.every_n_steps;
  // One more than are kept, since the oldest goes only when the newest is whole.
  const int64_t checkpoints = every == 0 ? 0 : std::min(steps / every, config.checkpoint.keep + 1);
  const auto available = static_cast<int64_t>(fs::space(folder).available);
  if (available >= bytes + checkpoints * checkpoint_bytes) return;
  log::warn(
      "final/ will need {}{}, but the disk of {} has {} free. Make room in time", format_bytes(bytes),
      checkpoints > 0 ? fmt::format(", and {} checkpoints {} each", checkpoints, format_bytes(checkpoint_bytes)) : "",
      folder.string(), format_bytes(available));
}

void FinalModel::save(const RunFolder* folder, Engine& engine, const std::string& name) const {
  const Llama& model = engine.model();
  save_weights(engine.ops().runtime(), model.store(), trained_set(model), [&](const TensorSource& source) {
    log::info("saved    {}", folder->publish(name, [&](const fs::path& to) { write(to, model, source); }).string());
  });
}

void FinalModel::write(const fs::path& to, const Llama& model, const TensorSource& source) const {
  const ModelSpec& spec = model.spec();
  if (spec.lora) {
    write_adapter(to, *spec.lora, base_name_, trained_tensors(model), source);
  } else {
    write_model_weights(to, trained_tensors(model), source);
    write_llama_config(to, spec.llama, spec.dtype, base_config_);
  }
  for (const fs::path& file : companions_) write_file(to / file.filename(), read_file(file));
  if (chat_template_) write_file(to / "chat_template.jinja", *chat_template_);  // overrides tokenizer_config.json's
}

}  // namespace temper
