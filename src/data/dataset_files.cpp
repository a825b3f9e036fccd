#include "src/data/dataset_files.hpp"

namespace temper {

DatasetFiles find_dataset_files(const std::string& path) { return {.read = {{path, path}}}; }

}  // namespace temper
