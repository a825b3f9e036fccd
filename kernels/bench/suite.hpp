#pragma once

#include <functional>
#include <string>

#include "kernels/bench/selection.hpp"
#include "temper/core/json.hpp"

namespace temper::bench {

using PrintLine = std::function<void(const std::string&)>;

// Measures each device's ceilings, and then its entries. Prints a table as it goes, and returns the same figures in
// the form that docs/benchmarks.md gives. An entry that fails is counted in "failed", and the others still run.
Json run_suite(const std::vector<DeviceEntries>& devices, const Options& options, const PrintLine& print);

}  // namespace temper::bench
