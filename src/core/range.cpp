#include "temper/core/range.hpp"

#include <vector>

namespace temper {
namespace {

thread_local std::vector<RangeListener*> listeners;

}  // namespace

RangeListener::RangeListener() { listeners.push_back(this); }
RangeListener::~RangeListener() { std::erase(listeners, this); }

Range::Range(const RangeInfo& info) {
  for (RangeListener* listener : listeners) listener->begin(info);
}

Range::~Range() {
  for (RangeListener* listener : listeners) listener->end();
}

}  // namespace temper
