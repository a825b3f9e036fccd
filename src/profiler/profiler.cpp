#include "temper/profiler/profiler.hpp"

namespace temper {

class Profiler::Session {};

void accept_profile_requests() {}

Profiler::Profiler(const Config& /*config*/, const ProfiledRun& /*run*/) {}
Profiler::~Profiler() = default;

}  // namespace temper
