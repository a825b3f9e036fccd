#include <cstdio>

#include "src/cli/commands.hpp"
#include "temper/check/op_table.hpp"
#include "temper/core/text.hpp"
#include "temper/cpu/backend.hpp"
#include "temper/cuda/backend.hpp"

namespace temper::cli {
namespace {

struct Examination {
  OpTableSize size;
  std::string filter;
  bool strict;
};

// Prints a line for each op, and one more for each case that fails. Returns whether all is well.
bool examine(Backend backend, const Examination& examination) {
  fmt::print("\n{}, {}\n", backend.name, format_bytes(backend.memory_bytes));
  std::string op;
  int cases = 0;
  int failures = 0;
  bool healthy = true;
  const auto close_op = [&] {
    if (cases == 0) return;
    fmt::print("  {:<6}{:<20}{:>3} cases\n", failures == 0 ? "ok" : "FAIL", op, cases);
    std::fflush(stdout);
    cases = failures = 0;
  };
  run_op_table(backend, examination.size, examination.filter, [&](const OpCaseResult& result) {
    if (result.op != op) close_op();
    op = result.op;
    ++cases;
    if (result.failure.empty()) return;
    ++failures;
    healthy = false;
    fmt::print("        {}, {}: {}\n", result.op, result.why, result.failure);
  });
  if (op.empty()) throw InputError("--op {} matches no op", quote(examination.filter));
  close_op();

  for (const auto& [name, implementation, reason] : backend.kernels->paths()) {
    fmt::print("  {} runs on {}{}\n", name, implementation,
               reason.empty() ? "" : "; the fast path gave way: " + reason);
    if (examination.strict && !reason.empty()) healthy = false;
  }
  return healthy;
}

int run_doctor(Arguments& arguments) {
  const std::string only = arguments.take_option("--device").value_or("");
  const Examination examination{arguments.take_flag("--quick") ? OpTableSize::small : OpTableSize::full,
                                arguments.take_option("--op").value_or(""), arguments.take_flag("--strict")};
  arguments.expect_no_more();
  if (!only.empty() && only != "cpu" && only != "cuda") throw InputError("--device {} is not cpu or cuda", quote(only));

  CudaDevices gpus;
  if (only != "cpu") {
    for (const std::string& line : describe_cuda_libraries()) fmt::print("{}\n", line);
    gpus = find_cuda_devices();
    if (gpus.count == 0 && only == "cuda") throw InputError("--device cuda, but {}", gpus.why_none);
    if (gpus.count == 0) fmt::print("GPU: none, since {}\n", gpus.why_none);
  }
  bool healthy = only == "cuda" || examine(open_cpu_backend(available_cores()), examination);
  for (int device = 0; device < gpus.count; ++device) {
    healthy = examine(open_cuda_backend({.device = device}), examination) && healthy;
  }
  fmt::print("\n{}\n", healthy ? "Every check passed." : "Some checks FAILED.");
  return healthy ? 0 : 1;
}

}  // namespace

const Command kDoctorCommand{"doctor", "doctor [options]", "list devices and libraries, and check each op on them",
                             R"(Options:
  --device cpu|cuda  only that kind of device; an error if there is none
  --op NAME          only ops whose name contains NAME
  --quick            only the small cases
  --strict           also fail if a library's fast path gave way to its fallback

Example:
  ./train doctor --device cuda --strict
)",
                             run_doctor};

}  // namespace temper::cli
