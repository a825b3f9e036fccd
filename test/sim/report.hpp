#pragma once

#include <string>

namespace temper::sim {

// With its namespaces and template arguments. The first call reads the program's symbols, which takes a moment.
const std::string& kernel_name(const void* kernel);

// Explains a crash on device memory. It replaces any other handler, such as the one that doctest sets for each test.
void watch_for_host_access();

}  // namespace temper::sim
