#pragma once

#include <memory>
#include <optional>

#include "temper/config/config.hpp"
#include "temper/device/backend.hpp"
#include "temper/formats/llama_config.hpp"
#include "temper/formats/repository.hpp"

// What a config's keys come to, once the model and the machine are known.
namespace temper {

// The configured model, before any weight is fetched.
struct BaseModel {
  std::unique_ptr<Repository> files;  // none for a preset
  LlamaConfig config;
};

BaseModel open_base_model(const Config& config);

int thread_count(const Config& config);
int64_t sequence_limit(const Config& config, const LlamaConfig& model);

struct Device {
  Backend backend;
  DType dtype;  // of weights and activations
};

Device open_device(const Config& config);

}  // namespace temper
