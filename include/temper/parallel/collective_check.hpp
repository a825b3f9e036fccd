#pragma once

#include <string>
#include <vector>

#include "temper/device/backend.hpp"
#include "temper/device/communicator.hpp"

namespace temper {

struct CollectiveResult {
  std::string name;                 // "all_reduce"
  std::string failure;              // on this rank; empty if none
  double bus_bytes_per_second = 0;  // what each rank would send in a ring, over the time taken; 0 for a group of one
};

// Checks each collective in fp32 and bf16, in place and apart, and then times it on about `timed_bytes`.
std::vector<CollectiveResult> check_collectives(Backend& backend, const Communicator& group, int64_t timed_bytes);

}  // namespace temper
