#pragma once

#include <functional>
#include <string>
#include <vector>

#include "test/support/support.hpp"

namespace temper::testing {

// The launcher's words, to go before a program's: for any user and any number of cores, on this machine alone.
std::vector<std::string> mpirun(int ranks);
doctest::skip skip_without_mpirun();

// Runs the current test case, or subcase, again under mpirun, and returns how that ended. There this call joins the
// world and runs `body`, and never returns. A failed check or an exception in `body` ends the job.
ProgramResult run_on_ranks(int ranks, const std::function<void()>& body, int timeout_seconds = 60);

}  // namespace temper::testing
