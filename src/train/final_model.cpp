#include "src/train/final_model.hpp"

#include "temper/core/log.hpp"
#include "temper/core/text.hpp"
#include "temper/formats/hf_model.hpp"
#include "temper/train/weights.hpp"

namespace temper {
namespace {

WeightsToSave trained_weights(Engine& engine) {
  const Llama& model = engine.model();
  return weights_to_save(engine.ops().runtime(), model.store(),
                         model.spec().lora ? WeightSet::adapters : WeightSet::base);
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
  const WeightsToSave weights = trained_weights(engine);
  for (const TensorSpec& tensor : weights.tensors) bytes += tensor.bytes();
  const auto available = static_cast<int64_t>(fs::space(folder).available);
  if (available >= bytes) return;
  log::warn("final/ will need {}, but the disk of {} has {} free. Make room before the run ends", format_bytes(bytes),
            folder.string(), format_bytes(available));
}

void FinalModel::write(const fs::path& folder, Engine& engine) const {
  const ModelSpec& spec = engine.model().spec();
  const WeightsToSave weights = trained_weights(engine);
  if (spec.lora) {
    write_adapter(folder, *spec.lora, base_name_, weights.tensors, weights.source);
  } else {
    write_model_weights(folder, weights.tensors, weights.source);
    write_llama_config(folder, spec.llama, spec.dtype, base_config_);
  }
  for (const fs::path& file : companions_) write_file(folder / file.filename(), read_file(file));
}

}  // namespace temper
