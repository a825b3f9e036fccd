// scripts/gpu-check, run against stand-ins for Temper and for a GPU host's tools.
#include "test/support/stand_ins.hpp"

namespace temper {
namespace {

using testing::check_contains;
using testing::ProgramResult;

// Sound, but as the variables in capitals say. The loss is 2 on the CPU, and the arena is 100 MiB.
// A GPU run that has an argument matching $WRONG has the loss $LOSS, and a timed run lasts until it is stopped.
constexpr std::string_view kTrainerStandIn = R"sh(
echo "gpus=$CUDA_VISIBLE_DEVICES $*" >>"$here/calls"
case $1 in
  --help) exit "${HELP_STATUS:-0}" ;;
  doctor)
    [ "${BROKEN_RANKS:-0}" != "${RANKS:-1}" ] || { echo "  FAIL  nccl:all_gather"; echo "Some checks FAILED."; exit 1; }
    [ -n "$NO_COLLECTIVES" ] || echo "  ok    nccl:all_reduce   ${RANKS:-1} rank${RANKS:+s, bus bandwidth 300 GB/s}"
    [ -z "$DOCTOR_SAYS" ] || { echo "$DOCTOR_SAYS"; exit 1; }
    exit ;;
  plan)
    printf '{\n"peak_memory_bytes": %s,\n"reserved_memory_bytes": 104857600,\n' "${PLANNED:-1048576}"
    printf '"library_reserve_bytes": 52428800\n}\n'
    exit ;;
  trace)
    [ -z "$NO_TRACE" ] || { echo "error: no such folder"; exit 2; }
    printf '{\n"kernels": %s,\n"kernels_tied": %s,\n' "${KERNELS:-90}" "${TIED:-90}"
    if [ -n "$NOTE" ]; then printf '"notes": [\n  "%s"\n],\n' "$NOTE"; else echo '"notes": [],'; fi
    printf '"steps": [\n  {}\n]\n}\n'
    exit ;;
esac
loss=2.00001 steps=4 rate=100 timed=
for argument; do
  case $argument in
    ${WRONG:-none}) loss=$LOSS ;;
  esac
  case $argument in
    device=cpu) loss=2.0 ;;
    *_full.toml) echo "${FULL_ERROR:-this run needs 70 GiB}"; exit 2 ;;
    *_lora.toml) steps=8 timed=1 ;;
    *_qlora.toml) steps=8 timed=1 rate=75 ;;
    profiler.enabled=true) echo "${CUPTI:+warning: profiles will have no GPU rows: $CUPTI}" ;;
    output_dir=*) out=${argument#*=} ;;
  esac
done
mkdir -p "$out"
[ -z "$timed" ] || echo $$ >"$here/running"
for step in $(seq "${STEPS:-$steps}"); do
  echo "{\"step\":$step,\"loss\":$loss,\"grad_norm\":1.5,\"tokens_per_second\":$((step * rate)).0,\
\"tflops_per_second\":3.0,\"peak_memory_bytes\":1048576}"
done >"$out/metrics.jsonl"
[ -z "$timed" ] || [ -n "$STEPS" ] || exec sleep 60)sh";

// $GPUS devices. Others use 1,000 MiB of each, and a timed run $USED more.
constexpr std::string_view kDriverStandIn = R"sh(
echo "nvidia-smi $*" >>"$here/calls"
case $1 in
  --query-gpu=index) seq 0 $((${GPUS:-4} - 1)) ;;
  --query-gpu=memory.used)
    if [ "$USED" = hidden ]; then echo "[Insufficient Permissions]"
    elif [ -e "$here/running" ] && [ -d "/proc/$(cat "$here/running")" ]; then echo $((1000 + ${USED:-130}))
    else echo 1000; fi ;;
  *) echo "a stand-in GPU, locale=$LC_ALL." ;;
esac)sh";

constexpr std::string_view kLauncherStandIn = R"sh(
[ "$1" != --version ] || { echo "${MPI:-mpirun (Open MPI) 4.1.4}"; exit "${MPI_STATUS:-0}"; }
while [ "$1" != -np ]; do shift; done
export RANKS=$2
shift 2
exec "$@")sh";

constexpr std::string_view kSanitizerStandIn = R"sh(
echo "isolate=$TEMPER_ISOLATE_TENSORS $*" >>"$here/calls"
[ -z "$SANITIZER_SAYS" ] || { echo "$SANITIZER_SAYS"; exit 1; })sh";

constexpr std::string_view kBenchStandIn = R"sh(
echo "gpus=$CUDA_VISIBLE_DEVICES bench $*" >>"$here/calls"
while [ "$1" != --json ]; do shift; done
echo '{"passed": 72}' >"$2"
[ -z "$BENCH_SAYS" ] || { echo "$BENCH_SAYS"; echo "71 passed, 1 failed"; exit 1; }
printf 'ceilings: 9.0 GFLOP/s\n72 passed, 0 failed\n')sh";

// Answers the question whether it has the peer, and then plays scripts/compare.
constexpr std::string_view kPythonStandIn = R"sh(
[ "$1" != -c ] || exit "${IMPORT_STATUS:-0}"
echo "python $*" >>"$here/calls"
while [ "$1" != --json ]; do shift; done
echo '{"results": []}' >"$2"
echo "lora: 1.50 times the peer at its best (eager)"
echo "${QLORA:-qlora: 2.00 times the peer at its best (eager)}"
exit "${COMPARE_STATUS:-0}")sh";

class GpuHost : public testing::StandIns {
 public:
  GpuHost() {
    add("train", kTrainerStandIn);
    add("nvidia-smi", kDriverStandIn);
    add("mpirun", kLauncherStandIn);
    add("compute-sanitizer", kSanitizerStandIn);
    add("temper-bench", kBenchStandIn);
    add("python3", kPythonStandIn);
    add("python", kPythonStandIn);
  }

  ProgramResult check(std::vector<std::string> variables, const std::vector<std::string>& options = {}) const {
    variables.insert(variables.begin(), {"env", "-u", "CUDA_VISIBLE_DEVICES", "-u", "PYTHON"});
    variables.insert(variables.end(), {"scripts/gpu-check", "--program", path("train"), "--report", path("report")});
    variables.insert(variables.end(), options.begin(), options.end());
    return run(variables);
  }
};

struct GpuHostCase {
  const char* stage;
  std::vector<std::string> variables;
  const char* line;
  const char* totals;  // so that no other check is upset
};

void check_gpu_hosts(int status, std::initializer_list<GpuHostCase> cases) {
  for (const GpuHostCase& c : cases) {
    INFO(c.variables.front());
    const ProgramResult result = GpuHost().check(c.variables, {"--stage", c.stage});
    CHECK(result.status == status);
    check_contains(result.out, {c.line, c.totals});
  }
}

}  // namespace

TEST_CASE("gpu-check: a sound host passes, with fallbacks made errors, and gets one report") {
  const GpuHost host;
  const ProgramResult result = host.check({"LC_ALL=de_DE.UTF-8"});
  CHECK(result.status == 0);
  check_contains(
      read_file(host.path("report")),
      {"38 passed, 0 failed, 1 skipped", "bench: llama2-7b: 72 passed", "qlora: 2.00 times the peer", "loss by 5.0e-06",
       "600 tokens/s", "0.75 times the tokens/s of LoRA", "the planned 1.0 MiB", "an overhead of 30.0 MiB",
       "each of the 90 kernels", "communicator of 4 are right; all_reduce has a bus bandwidth of 300 GB/s",
       "a stand-in GPU, locale=C."});
  check_contains(
      host.calls(),
      {"gpus=0 doctor --device cuda --strict", "gpus=0,1,2,3 doctor",
       "dtype=bf16 cuda.matmul=cublaslt cuda.attention=cudnn",
       "method=lora dtype=bf16 cuda.matmul=cublaslt cuda.attention=flash", "cuda.matmul=portable cuda.attention=flash",
       "cuda.attention=flash deterministic=true memory.recompute=full memory.offload_activations=true",
       "isolate=1 --tool memcheck", "--padding", "isolate=1 --tool racecheck",
       "gpus=0 bench --device cuda --model llama2-7b",
       "python -m reference.speed --device cuda --preset llama2-7b --methods lora,qlora --peers eager --seconds 4"});
  CHECK(host.calls().find("pip") == std::string::npos);
  check_contains(read_file(host.path("report-bench.json")), {"passed"});
  check_contains(read_file(host.path("report-compare.json")), {"results"});
}

TEST_CASE("gpu-check: CUDA_VISIBLE_DEVICES chooses the GPUs, for the driver's count too") {
  const GpuHost host;
  for (const char* stage : {"speed", "ranks"}) {
    CHECK(host.check({"CUDA_VISIBLE_DEVICES=3,1"}, {"--stage", stage}).status == 0);
  }
  check_contains(host.calls(), {"gpus=3 plan", "--id=3\n", "gpus=3,1 doctor"});
}

TEST_CASE("gpu-check: a run that differs from its reference fails") {
  check_gpu_hosts(
      1, {{"training", {"WRONG=dtype=fp32", "LOSS=2.001"}, "FAIL  training: full, fp32", " 6 failed"},
          {"training", {"WRONG=method=qlora", "LOSS=1.99"}, "FAIL  training: qlora, bf16", " 2 failed"},
          {"training",
           {"WRONG=*=int8", "LOSS=null"},
           "8-bit moments, fp32, fast paths: differs from the CPU in loss by a missing",
           " 1 failed"},
          {"training", {"WRONG=*=flash", "LOSS=2.01"}, "FAIL  training: lora, bf16, flash", " 2 failed"},
          {"training", {"WRONG=*golden/models*", "LOSS=2.01"}, "FAIL  training: sliding window", " 3 failed"},
          {"training", {"WRONG=*offload_optimizer*", "LOSS=2.00001001"}, "FAIL  training: full recomp", " 2 failed"},
          {"training", {"STEPS=3"}, "a missing or non-finite value", "0 passed"},
          {"ranks", {"WRONG=parallel.tensor=2", "LOSS=2.001"}, "FAIL  ranks: parallel.tensor=2", " 2 failed"},
          {"ranks", {"WRONG=parallel.strategy=*", "LOSS=2.001"}, "FAIL  ranks: parallel.strategy=fsdp", " 4 failed"}});
}

TEST_CASE("gpu-check: each other check fails when it should") {
  check_gpu_hosts(
      1,
      {{"machine", {"HELP_STATUS=127"}, "does not start", " 1 failed"},
       {"ops", {"DOCTOR_SAYS=attention gave way"}, "FAIL  ops: exit status 1: attention gave way", " 1 failed"},
       {"profiler", {"TIED=89"}, "1 of the 90 kernels are tied to no op", " 1 failed"},
       {"profiler", {"KERNELS=0", "TIED=0"}, "has no kernels", " 1 failed"},
       {"profiler", {"NOTE=CUPTI dropped 3 records"}, "CUPTI dropped 3 records", " 1 failed"},
       {"profiler", {"NO_TRACE=1"}, "cannot be read: exit status 2: error: no such folder", " 1 failed"},
       {"profiler", {"CUPTI=another tool is using CUPTI"}, "another tool", " 1 failed"},
       {"profiler", {"CUPTI=/lib/libcupti.so.13 does not load"}, "does not load", " 1 failed"},
       {"speed", {"WRONG=device=cuda", "LOSS=null"}, "not finite", " 2 failed"},
       {"speed", {"STEPS=5"}, "FAIL  speed: llama2-7b, qlora", " 2 failed"},
       {"speed", {"FULL_ERROR=unknown key"}, "FAIL  speed: llama2-7b, full", " 1 failed"},
       {"speed", {"PLANNED=1048577"}, "the peak is 1048576 bytes, but the plan says 1048577", " 2 failed"},
       {"speed", {"PLANNED=null"}, "there is no plan", " 2 failed"},
       {"speed", {"USED=99"}, "FAIL  memory: llama2-7b, lora: the driver counts 99.0 MiB", " 2 failed"},
       {"speed", {"USED=151"}, "an overhead of 51.0 MiB", " 2 failed"},
       {"ranks", {"BROKEN_RANKS=1", "GPUS=1"}, "of 1: exit status 1: FAIL nccl:all_gather", " 1 failed"},
       {"ranks", {"BROKEN_RANKS=4"}, "FAIL  ranks: NCCL's collectives in a communicator of 4", " 1 failed"},
       {"ranks", {"NO_COLLECTIVES=1"}, "doctor did not check them", " 2 failed"},
       {"ranks", {"MPI_STATUS=1"}, "FAIL  ranks: mpirun", " 1 failed"},
       {"bench",
        {"BENCH_SAYS=add/tiny  FAIL y[0, 0] is 1"},
        "FAIL  bench: exit status 1: add/tiny FAIL y",
        " 1 failed"},
       {"compare", {"QLORA=qlora eager  FAILED: not the same work", "COMPARE_STATUS=1"}, "not the same", " 1 failed"},
       {"compare", {"QLORA=nothing"}, "qlora: it gave no ratio", " 1 failed"},
       {"sanitizer", {"SANITIZER_SAYS=Invalid write"}, "memcheck: exit status 1: Invalid write", " 3 failed"},
       {"sanitizer", {"SANITIZER_SAYS=Race reported"}, "FAIL  sanitizer: flash attention, racecheck", " 3 failed"}});
}

TEST_CASE("gpu-check: what the host lacks is skipped aloud") {
  check_gpu_hosts(
      0,
      {{"profiler", {"CUPTI=libcupti.so.13 was not found"}, "SKIP  profiler", "0 passed"},
       {"speed", {"USED=hidden"}, "SKIP  memory: llama2-7b, lora: nvidia-smi", " 3 skipped"},
       {"ranks", {"GPUS=1"}, "need a second GPU", "1 passed, 0 failed, 1 skipped"},
       {"ranks", {"MPI=not found", "MPI_STATUS=127"}, "SKIP  ranks: there are 4 GPUs", "1 passed"},
       {"ranks", {"MPI=HYDRA build details"}, "Open MPI's mpirun is not installed", "1 passed"},
       {"bench", {"SECONDS=420"}, "run it alone with --stage bench", "0 passed"},
       {"compare", {"IMPORT_STATUS=1"}, "SKIP  compare: there is no Python with torch", "0 passed"},
       {"compare", {"PYTHON=/no/such/python"}, "SKIP  compare: there is no Python", "0 passed"},
       {"compare", {"IMPORT_STATUS=3"}, "sees no GPU", "0 passed"},
       {"compare", {"QLORA=qlora  eager  SKIPPED: bitsandbytes is not installed"}, "qlora: bitsandbytes", "1 passed"},
       {"compare",
        {"QLORA=error: --seconds ran out before the model was ready", "COMPARE_STATUS=1"},
        "SKIP  compare: --seconds ran out",
        "0 passed"},
       {"sanitizer", {"SANITIZER_SAYS=Device not supported"}, "SKIP  sanitizer", " 3 skipped"}});
}

TEST_CASE("gpu-check: nothing starts when a stage's time is up, which --time-scale puts off") {
  const GpuHost host;
  const std::vector<std::string> late{"SECONDS=500"};  // where bash's clock starts
  check_contains(host.check(late, {"--stage", "ops"}).out, {"FAIL  ops: the stage's time ran out"});
  CHECK(host.calls().find("doctor") == std::string::npos);
  CHECK(host.check(late, {"--stage", "ops", "--time-scale", "2"}).status == 0);
}

TEST_CASE("gpu-check: bad usage is refused") {
  const GpuHost host;
  for (const std::string option : {"--stage", "--tokens", "--program", "--time-scale", "--other"}) {
    const ProgramResult result = host.check({}, {option, "other"});
    CHECK(result.status == 2);
    check_contains(result.err, {"other"});
  }
}

}  // namespace temper
