#pragma once

#include <string>

namespace temper::sim {

// With its namespaces and template arguments. The first call reads the program's symbols, which takes a moment.
const std::string& kernel_name(const void* kernel);

}  // namespace temper::sim
