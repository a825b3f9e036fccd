// The build's and the GPU host's shell scripts, run against stand-ins for the programs that they call.
#include <fmt/core.h>

#include "temper/core/text.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

using testing::check_contains;
using testing::ProgramResult;

doctest::skip skip_without_checkout() { return testing::skip_unless(fs::exists("Makefile"), "it needs a checkout"); }

// A folder of shell scripts that comes first on PATH. In them, $here is that folder.
class StandIns {
 public:
  StandIns() { folder_.write("calls", ""); }

  std::string add(const std::string& name, std::string_view script) const {
    const fs::path file = folder_.write(name, fmt::format("#!/bin/sh\nhere=$(dirname \"$0\")\n{}\n", script));
    fs::permissions(file, fs::perms::owner_all);
    return file;
  }

  ProgramResult run(std::vector<std::string> command) const {
    const std::string path = fmt::format("PATH={}:{}", folder_.path().string(), environment("PATH").value_or(""));
    command.insert(command.begin(), {"env", "-u", "MAKEFLAGS", "-u", "INSTALL_PACKAGES", path});
    return testing::run_program(command);
  }

  std::string path(const std::string& name) const { return folder_ / name; }
  std::string calls() const { return read_file(folder_ / "calls"); }

 private:
  testing::TempDir folder_;
};

// Every package but libfmt-dev is installed, until apt-get installs that too.
class MachineWithoutFmt : public StandIns {
 public:
  explicit MachineWithoutFmt(int user = 0) {
    add("id", fmt::format("echo {}", user));
    add("dpkg-query", R"(for p; do [ "$p" != libfmt-dev -o -e "$here/done" ] && echo " $p=installed "; done)");
    add("pkg-config", R"([ -e "$here/done" ] && echo -lfound-after-install)");
    add("apt-get", R"(echo "apt-get $*" >>"$here/calls"; case "$*" in *install*) touch "$here/done"; esac)");
    add("sudo", R"(printf "sudo " >>"$here/calls"; exec "$@")");
  }

  // Builds nothing, and touches nothing of the real build's.
  ProgramResult make(std::vector<std::string> arguments) const {
    // The goal comes by a file and not by --eval, so that make is tested as users run it: with no flag at all.
    write_file(path("show.mk"), "show:;@echo $(LDLIBS)\n");
    arguments.insert(arguments.begin(),
                     {"env", "MAKEFILES=" + path("show.mk"), "make", "CUDA=0", "BUILD=" + path("build")});
    return run(arguments);
  }
};

// Trains as $CUDA_LOSS, $CUDA_STEPS and $DOCTOR_STATUS say, with a CPU whose loss is 2.
constexpr std::string_view kTrainerStandIn = R"(
echo "$*" >>"$here/calls"
loss=2.0 steps=4
for argument; do
  case $argument in
    --help) exit 0 ;;
    doctor) echo "attention gave way"; exit "${DOCTOR_STATUS:-0}" ;;
    device=cuda) loss=${CUDA_LOSS:-2.00001} steps=${CUDA_STEPS:-$steps} ;;
    *_full.toml) echo "${FULL_ERROR:-this run needs 70 GiB}"; exit 2 ;;
    *_lora.toml) steps=8 ;;
    output_dir=*) out=${argument#*=} ;;
  esac
done
mkdir -p "$out/final"
for step in $(seq "$steps"); do
  echo "{\"step\":$step,\"loss\":$loss,\"grad_norm\":1.5,\"tokens_per_second\":${step}00.0,\
\"tflops_per_second\":3.0,\"peak_memory_bytes\":1048576}"
done >"$out/metrics.jsonl")";

constexpr std::string_view kSanitizerStandIn = R"(
echo "isolate=$TEMPER_ISOLATE_TENSORS $*" >>"$here/calls"
[ -z "$SANITIZER_SAYS" ] || { echo "$SANITIZER_SAYS"; exit 1; })";

class GpuHost : public StandIns {
 public:
  GpuHost() {
    add("train", kTrainerStandIn);
    add("compute-sanitizer", kSanitizerStandIn);
    add("nvidia-smi", "echo a stand-in GPU");
  }

  ProgramResult check(const std::string& variable, std::vector<std::string> options = {}) const {
    options.insert(options.begin(),
                   {variable, "scripts/gpu-check", "--program", path("train"), "--report", path("report")});
    return run(options);
  }
};

}  // namespace

TEST_CASE("packages: make installs what is missing, once, and uses it in the same run" * skip_without_checkout()) {
  const MachineWithoutFmt machine;
  const ProgramResult first = machine.make({"show"});
  CHECK(first.status == 0);
  check_contains(first.err, {"Installing libfmt-dev with apt-get", "INSTALL_PACKAGES=0"});
  check_contains(first.out, {"-lfound-after-install"});
  const std::string calls = machine.calls();
  check_contains(calls, {" update\n", "--no-remove libfmt-dev\n"});
  CHECK(calls.find("sudo") == std::string::npos);

  CHECK(machine.make({"show"}).err.find("Installing") == std::string::npos);
  CHECK(machine.calls() == calls);
}

TEST_CASE("packages: another user goes through sudo, or is given the command" * skip_without_checkout()) {
  const MachineWithoutFmt allowed(1000);
  CHECK(allowed.make({"show"}).status == 0);
  check_contains(allowed.calls(), {"sudo apt-get"});

  const MachineWithoutFmt refused(1000);
  refused.add("sudo", "exit 1");
  const ProgramResult result = refused.make({"show"});
  CHECK(result.status == 2);
  check_contains(result.err, {"  sudo apt-get update && sudo apt-get install --no-install-recommends libfmt-dev\n"});
}

TEST_CASE("packages: the opt-out, a dry run and clean install nothing" * skip_without_checkout()) {
  const MachineWithoutFmt machine;
  const ProgramResult opted_out = machine.make({"INSTALL_PACKAGES=0", "show"});
  CHECK(opted_out.status == 0);
  check_contains(opted_out.err, {"Missing packages: libfmt-dev"});
  CHECK(machine.make({"-n", "show"}).status == 0);
  machine.add("rm", "");
  CHECK(machine.make({"clean"}).status == 0);
  CHECK(machine.calls().empty());
}

TEST_CASE("packages: each goal installs its own groups" * skip_without_checkout()) {
  const struct {
    const char* goal;
    const char* wanted;
    const char* unwanted;
  } cases[] = {{"show", "g++", "doctest-dev"},
               {"show", "ca-certificates", "python3-pip"},
               {"test", "libboost-context-dev", "clang-tidy"},
               {"dist", "doctest-dev", "shellcheck"},
               {"lint", "clang-tidy", "patchelf"}};
  for (const auto& c : cases) {
    INFO(c.goal);
    const MachineWithoutFmt machine;
    machine.add("dpkg-query", R"(echo "$*" >>"$here/calls")");
    machine.add("apt-get", "exit 100");
    CHECK(machine.make({c.goal}).status == 2);
    check_contains(machine.calls(), {c.wanted});
    CHECK(machine.calls().find(c.unwanted) == std::string::npos);
  }
}

TEST_CASE("layers: a module includes only the shared headers of modules below it" * skip_without_checkout()) {
  const struct {
    const char* file;
    const char* header;
    const char* complaint;
  } cases[] = {{"src/model/a.cpp", "temper/device/ops.hpp", ""},
               {"kernels/cuda/a.cu", "kernels/cuda/launch.cuh", ""},
               {"src/device/a.cpp", "temper/cpu/backend.hpp", "cpu is above it"},
               {"include/temper/core/a.hpp", "temper/train/trainer.hpp", "train is above it"},
               {"src/train/a.cpp", "src/data/bpe.hpp", "is private"},
               {"include/temper/data/a.hpp", "src/data/bpe.hpp", "is private"},
               {"src/core/a.cpp", "../cli/a.hpp", "belongs to no module"},
               {"src/new/a.cpp", "temper/core/text.hpp", "does not list the module new"}};
  for (const auto& c : cases) {
    INFO(c.file, " includes ", c.header);
    const testing::TempDir project;
    for (const char* folder : {"include", "src", "kernels"}) make_directories(project / folder);
    project.write(c.file, fmt::format("#include \"{}\"\n", c.header));
    const ProgramResult result =
        testing::run_program({"env", "-C", project.path(), fs::absolute("scripts/check-layers")});
    CHECK(result.status == (*c.complaint == '\0' ? 0 : 1));
    check_contains(result.out, {c.complaint});
  }
}

TEST_CASE("gpu-check: a sound host passes, with fallbacks made errors, and gets one report") {
  const GpuHost host;
  const ProgramResult result = host.check("DOCTOR_STATUS=0");
  CHECK(result.status == 0);
  check_contains(read_file(host.path("report")),
                 {"10 passed, 0 failed, 1 skipped", "loss by 5.0e-06", "600 tokens/s", "1.0MiB", "a stand-in GPU"});
  check_contains(host.calls(),
                 {"doctor --device cuda --strict", "dtype=bf16 device=cuda cuda.matmul=cublaslt cuda.attention=cudnn",
                  "isolate=1 --tool memcheck", "--padding", "isolate=1 --tool racecheck"});
}

TEST_CASE("gpu-check: numbers are read with a decimal point in any locale") {
  const GpuHost host;
  host.add("nvidia-smi", "echo \"locale=$LC_ALL.\"");
  host.check("LC_ALL=de_DE.UTF-8", {"--stage", "machine"});
  check_contains(read_file(host.path("report")), {"locale=C."});
}

TEST_CASE("gpu-check: each stage fails when it should") {
  const struct {
    const char* variable;
    const char* stage;
    const char* line;
  } cases[] = {{"DOCTOR_STATUS=1", "ops", "FAIL  ops: exit status 1: attention gave way"},
               {"CUDA_LOSS=2.001", "training", "FAIL  training: full, fp32"},
               {"CUDA_LOSS=1.99", "training", "FAIL  training: lora, bf16"},
               {"CUDA_LOSS=null", "training", "a missing or non-finite value"},
               {"CUDA_STEPS=3", "training", "a missing or non-finite value"},
               {"SANITIZER_SAYS=Invalid write", "sanitizer", "FAIL  sanitizer: memcheck: exit status 1: Invalid write"},
               {"CUDA_LOSS=null", "speed", "not finite"},
               {"CUDA_STEPS=5", "speed", "FAIL  speed: llama2-7b, lora"},
               {"FULL_ERROR=unknown key", "speed", "FAIL  speed: llama2-7b, full"}};
  for (const auto& c : cases) {
    INFO(c.variable);
    const ProgramResult result = GpuHost().check(c.variable, {"--stage", c.stage});
    CHECK(result.status == 1);
    check_contains(result.out, {c.line});
  }
}

TEST_CASE("gpu-check: a sanitizer that cannot work is skipped aloud, and bad usage is refused") {
  const GpuHost host;
  const ProgramResult skipped = host.check("SANITIZER_SAYS=Device not supported", {"--stage", "sanitizer"});
  CHECK(skipped.status == 0);
  check_contains(skipped.out, {"0 passed, 0 failed, 2 skipped"});

  for (const std::string option : {"--stage", "--tokens", "--program", "--other"}) {
    const ProgramResult result = host.check("DOCTOR_STATUS=0", {option, "other"});
    CHECK(result.status == 2);
    check_contains(result.err, {"other"});
  }
}

}  // namespace temper
