#include "src/train/final_model.hpp"

#include "temper/core/log.hpp"
#include "temper/core/text.hpp"
#include "temper/formats/hf_model.hpp"
#include "temper/train/weights.hpp"

namespace temper {
namespace {

WeightSet trained_set(const Llama& model) { return model.spec().lora ? WeightSet::adapters : WeightSet::base; }

std::vector<TensorSpec> trained_tensors(const Llama& model) {
  return tensors_to_save(model.store(), trained_set(model));
}

}  // namespace

FinalModel::FinalModel(const BaseModel& base) {
  if (!base.files) return;
  const std::string& name = base.files->name();
  base_name_ = fs::is_directory(name) ? fs::absolute(name).lexically_normal().string() : name;
  base_config_ = base.files->get("config.json");
  companions_ = fetch_companion_files(*base.files);
}

void FinalModel::check_room(const fs::path& folder, Engine& engine) {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : trained_tensors(engine.model())) bytes += tensor.bytes();
  const auto available = static_cast<int64_t>(fs::space(folder).available);
  if (available >= bytes) return;
  log::warn("final/ will need {}, but the disk of {} has {} free. Make room before the run ends", format_bytes(bytes),
            folder.string(), format_bytes(available));
}

void FinalModel::save(const RunFolder* folder, Engine& engine) const {
  const Llama& model = engine.model();
  save_weights(engine.ops().runtime(), model.store(), trained_set(model), [&](const TensorSource& source) {
    log::info("saved    {}", folder->publish([&](const fs::path& to) { write(to, model, source); }).string());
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
}

}  // namespace temper
