#pragma once

#include <span>
#include <string_view>

#include "temper/core/tensor.hpp"

namespace temper {

// The work in one op: useful arithmetic, and the least memory traffic that could do it.
struct Cost {
  double flops = 0;
  double bytes = 0;
};

struct RangeInfo {
  std::string_view name;                       // a literal, so listeners may keep it
  int64_t index = -1;                          // the 7 of "layer 7"; -1 for none
  Cost cost = {};                              // ops only
  std::span<const ConstTensor> operands = {};  // ops only; valid during begin()
};

// Hears of each range that its thread opens while it exists. Ranges nest.
class RangeListener {
 public:
  RangeListener();
  RangeListener(const RangeListener&) = delete;
  RangeListener& operator=(const RangeListener&) = delete;
  virtual ~RangeListener();

  virtual void begin(const RangeInfo& range) = 0;
  virtual void end() = 0;
};

// Names the work done during its lifetime: a phase, a layer or an op. Nearly free when nothing listens.
class Range {
 public:
  explicit Range(const RangeInfo& info);
  explicit Range(std::string_view name, int64_t index = -1) : Range(RangeInfo{name, index}) {}
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range();
};

}  // namespace temper
