#include <unistd.h>

#include <cstdio>

#include "temper/check/op_table.hpp"
#include "temper/cpu/backend.hpp"
#include "temper/cuda/backend.hpp"
#include "temper/device/ops.hpp"
#include "test/sim/sim.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

// Opens only the op's own library, which saves the other's self-check.
Backend open_for(std::string_view op, PathChoice choice, bool deterministic = false) {
  return open_cuda_backend({.deterministic = deterministic,
                            .matmul = op == "matmul" ? choice : PathChoice::portable,
                            .attention = op == "attention" ? choice : PathChoice::portable});
}

PathInUse path_of(const Backend& backend, std::string_view op) {
  for (const PathInUse& path : backend.kernels->paths()) {
    if (path.op == op) return path;
  }
  throw std::logic_error("no such path");
}

std::string standard_error_of(const std::function<void()>& action) {
  const testing::TempDir folder;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen((folder / "err").c_str(), "w"), std::fclose);
  {
    const std::shared_ptr<void> restore(nullptr, [before = dup(STDERR_FILENO)](void* /*unused*/) {
      dup2(before, STDERR_FILENO);
      close(before);
    });
    dup2(fileno(file.get()), STDERR_FILENO);
    action();
  }
  return read_file(folder / "err");
}

// Runs one op on fixed inputs, and gives everything that it wrote.
class Probe {
 public:
  explicit Probe(Backend& backend)
      : backend_(backend), arena_(*backend.runtime, Arena::kUnlimited, /*isolate=*/true), ops_(backend, arena_) {}

  std::vector<float> run(std::string_view op) { return op == "matmul" ? matmul() : attention({20, 1, 9}); }

  std::vector<float> matmul() {
    const Tensor c = random(DType::bf16, {9, 20});
    const Tensor a = random(DType::bf16, {9, 70});
    const Tensor b = random(DType::bf16, {70, 20});
    return without_waiting({c}, [&] { ops_.matmul(c, a, b, {.accumulate = true}); });
  }

  std::vector<float> attention(const std::vector<int32_t>& lengths, Heads heads = {2, 1, 16}, DType dtype = DType::bf16,
                               std::initializer_list<int64_t> nan_rows = {}) {
    std::vector<int32_t> starts{0};
    for (const int32_t length : lengths) starts.push_back(starts.back() + length);
    const Tensor device_starts = blank(DType::i32, {1, std::ssize(starts)});
    backend_.runtime->upload(device_starts.data(), starts.data(), device_starts.bytes());
    const Sequences sequences{device_starts, starts};
    const int64_t rows = round_up(starts.back(), backend_.traits.row_multiple);
    const Tensor qkv = random(dtype, {rows, heads.qkv_width()});
    const std::vector<uint8_t> nans(qkv.slice_rows(0, 1).bytes(), 0xff);
    for (const int64_t row : nan_rows)
      backend_.runtime->upload(qkv.slice_rows(row, 1).data(), nans.data(), std::ssize(nans));
    const Tensor dout = random(dtype, {rows, heads.query_width()});
    const Tensor out = blank(dtype, dout.shape());
    const Tensor lse = blank(DType::f32, {rows, heads.query});
    const Shape keys{rows, heads.key_width()};
    const AttentionGradients d{blank(dtype, dout.shape()), blank(dtype, keys), blank(dtype, keys)};
    return without_waiting({out, lse, d.q, d.k, d.v}, [&] {
      ops_.attention(out, lse, qkv, sequences, heads);
      ops_.attention_backward(d, dout, qkv, out, lse, sequences, heads);
    });
  }

 private:
  Tensor blank(DType dtype, Shape shape) {
    return buffers_.emplace_back(arena_.allocate("probe", Category::temporaries, dtype, shape));
  }

  Tensor random(DType dtype, Shape shape) {
    const Tensor tensor = blank(dtype, shape);
    ops_.fill_uniform(tensor, RandomKey(shape.cols, RandomUse::tests), 1);
    return tensor;
  }

  std::vector<float> without_waiting(std::initializer_list<Tensor> results, const std::function<void()>& action) {
    const int64_t waits = sim::counts().host_waits;
    action();
    CHECK(sim::counts().host_waits == waits);
    std::vector<float> values;
    for (const Tensor& result : results) {
      const Tensor wide = blank(DType::f32, result.shape());
      ops_.convert(wide, result);
      values.resize(values.size() + wide.elements());
      backend_.runtime->download(&*(values.end() - wide.elements()), wide.data(), wide.bytes());
    }
    return values;
  }

  Backend& backend_;
  Arena arena_;
  Ops ops_;
  std::vector<Buffer> buffers_;
};

TEST_CASE("library_paths: each path matches float64") {
  const struct {
    const char* op;
    PathChoice choice;
    const char* machine;
    const char* implementation;
  } cases[] = {
      {"matmul", PathChoice::portable, "sm_89", "portable kernel"},
      {"matmul", PathChoice::library, "sm_90", "cuBLASLt stand-in"},
      {"attention", PathChoice::portable, "sm_89", "portable kernel"},  // the chip with the least shared memory
      {"attention", PathChoice::automatic, "sm_90",
       "cuDNN stand-in; portable kernel for fp32, head size 264, head size 6, tensors not aligned to 16 bytes"},
      {"attention", PathChoice::automatic, "sm_80",
       "cuDNN stand-in; portable kernel for fp32, head size 256, head size 264, head size 6, tensors not aligned to 16 "
       "bytes"},
  };
  for (const auto& test : cases) {
    const testing::ScopedEnvironment machine("TEMPER_SIM_MACHINE", test.machine);
    Backend backend = open_for(test.op, test.choice);
    int count = 0;
    run_op_table(backend, OpTableSize::small, test.op, [&](const OpCaseResult& result) {
      INFO(fmt::format("{} by {} on {}: {}", result.op, test.implementation, test.machine, result.why));
      CHECK(result.failure == "");
      ++count;
    });
    CHECK(count > 0);
    CHECK(path_of(backend, test.op).implementation == test.implementation);
    CHECK(path_of(backend, test.op).fallback_reason == "");
  }
}

TEST_CASE("library_paths: a pass that takes cuDNN several calls matches the portable kernel") {
  const struct {
    const char* machine;
    std::vector<int32_t> lengths;
  } cases[] = {
      {"sm_90", std::vector<int32_t>(259, 1)},       // more sequences than slots
      {"sm_80", {3, 1, 130, 2, 9, 1, 4, 4, 2, 70}},  // padding would outgrow the workspace
  };
  for (const auto& [name, lengths] : cases) {
    const testing::ScopedEnvironment machine("TEMPER_SIM_MACHINE", name);
    Backend library = open_for("attention", PathChoice::library);
    Backend portable = open_for("attention", PathChoice::portable);
    const Heads heads{1, 1, 16};
    const std::vector<float> got = Probe(library).attention(lengths, heads);
    const std::vector<float> wanted = Probe(portable).attention(lengths, heads);
    int far_apart = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      // One bf16 step of the result, and one of a weight near 1, since cuDNN rounds p and ds.
      if (!(std::abs(got[i] - wanted[i]) <= std::abs(wanted[i]) / 128 + 1.0F / 256)) ++far_apart;
    }
    CHECK(far_apart == 0);
  }
}

TEST_CASE("library_paths: an old cuDNN gets the zeroed workspace that it needs") {
  Backend recent = open_for("attention", PathChoice::library);
  const testing::ScopedEnvironment fault("TEMPER_SIM_CUDNN", "old");
  Backend old = open_for("attention", PathChoice::library);
  CHECK((Probe(old).run("attention") == Probe(recent).run("attention")));
}

TEST_CASE("library_paths: a faulty library gives way with one warning, unless it was demanded") {
  const struct {
    std::string op;
    const char* fault;
    bool seen_at_start;
    const char* reason;
  } cases[] = {
      {"matmul", "missing", true, "was not found"},
      {"matmul", "refusing", true, "has no algorithm"},
      {"matmul", "wrong", true, "failed its self-check: a bf16 forward product"},
      {"matmul", "wrong_backward", true, "failed its self-check: a bf16 weight gradient"},
      {"matmul", "imprecise", true, "failed its self-check: an fp32 product"},
      {"matmul", "picky", false, "has no algorithm for bf16 [9, 20]"},
      {"matmul", "failing", false, "cublasLtMatmul gave CUBLAS_STATUS_EXECUTION_FAILED"},
      {"attention", "missing", true, "was not found"},
      {"attention", "refusing", true, "could not plan"},
      {"attention", "wrong", true, "failed its self-check: out"},
      {"attention", "wrong_backward", true, "failed its self-check: dk"},
      {"attention", "wrong_ungrouped", true, "failed its self-check: dk"},
      {"attention", "wrong_far", true, "at [128, 0]"},
      {"attention", "overreaching", true, "nan at"},
      {"attention", "picky", false, "could not plan"},
      {"attention", "failing", false, "could not run"},
      {"attention", "greedy", false, "wants a workspace of 1.0"},
  };
  for (const auto& test : cases) {
    INFO(fmt::format("{} that is {}", test.op, test.fault));
    const testing::ScopedEnvironment fault(test.op == "matmul" ? "TEMPER_SIM_CUBLASLT" : "TEMPER_SIM_CUDNN",
                                           test.fault);
    Backend portable = open_for(test.op, PathChoice::portable);
    const std::vector<float> wanted = Probe(portable).run(test.op);

    const std::string warnings = standard_error_of([&] {
      Backend backend = open_for(test.op, PathChoice::automatic);
      CHECK(path_of(backend, test.op).fallback_reason.empty() != test.seen_at_start);
      for (int call = 0; call < 2; ++call) CHECK((Probe(backend).run(test.op) == wanted));
      testing::check_contains(path_of(backend, test.op).fallback_reason, {test.reason});
      CHECK(path_of(backend, test.op).implementation.starts_with("portable kernel"));
    });
    testing::check_contains(warnings, {"warning: " + test.op, test.reason});
    CHECK(std::count(warnings.begin(), warnings.end(), '\n') == 1);

    const auto demand_library = [&] {
      Backend backend = open_for(test.op, PathChoice::library);
      Probe(backend).run(test.op);
    };
    CHECK_THROWS_WITH_AS(demand_library(), doctest::Contains(test.reason), RunError);
  }
}

TEST_CASE("library_paths: a cuDNN that gets windows wrong gives way only where a window hides a key") {
  const testing::ScopedEnvironment fault("TEMPER_SIM_CUDNN", "wrong_window");
  Backend portable = open_for("attention", PathChoice::portable);
  Backend backend = open_for("attention", PathChoice::automatic);
  CHECK(standard_error_of([&] { Probe(backend).attention({20, 9}, {2, 1, 16, 20}); }) == "");
  CHECK(path_of(backend, "attention").implementation == "cuDNN stand-in");

  const Heads heads{2, 1, 16, 4};
  const std::string warning = standard_error_of([&] {
    CHECK((Probe(backend).attention({20, 9}, heads) == Probe(portable).attention({20, 9}, heads)));
  });
  testing::check_contains(warning, {"warning: attention", "with a sliding window", "failed its self-check"});
}

// A tile that was only masked would spread its NaN, as 0 · NaN.
TEST_CASE("library_paths: our own kernels never read a tile outside the window") {
  constexpr int kRows = 5 * 64;
  const Heads heads{1, 1, 8, 10};
  const auto check = [&](Backend backend) {
    const std::vector<float> results = Probe(backend).attention({kRows}, heads, DType::f32, {0, kRows - 1});
    const float* result = results.data();
    for (const int64_t width : {8, 1, 8, 8, 8}) {  // out, lse, dq, dk, dv
      CHECK(std::all_of(result + 128 * width, result + 192 * width, [](float x) { return std::isfinite(x); }));
      result += kRows * width;
    }
    CHECK(std::isnan(results.front()));
  };
  check(open_for("attention", PathChoice::portable));
  for (const int threads : {1, 4}) check(open_cpu_backend(threads));  // its two forms of backward
}

TEST_CASE("library_paths: what cuDNN is not meant for gives no warning, but fails if it was demanded") {
  const struct {
    const char* kind;
    bool deterministic;
    Heads heads;
    DType dtype;
  } cases[] = {
      {"fp32", false, {2, 1, 16}, DType::f32},
      {"head size 10", false, {2, 1, 10}, DType::bf16},
      {"deterministic runs", true, {2, 1, 16}, DType::bf16},
  };
  for (const auto& test : cases) {
    const auto run = [&](PathChoice choice) {
      Backend backend = open_for("attention", choice, test.deterministic);
      Probe(backend).attention({5, 2}, test.heads, test.dtype);
      CHECK(path_of(backend, "attention").implementation == fmt::format("portable kernel for {}", test.kind));
      CHECK(path_of(backend, "attention").fallback_reason == "");
    };
    CHECK(standard_error_of([&] { run(PathChoice::automatic); }) == "");
    CHECK_THROWS_WITH_AS(run(PathChoice::library), doctest::Contains(test.kind), RunError);
  }
}

TEST_CASE("library_paths: the portable kernels give the same bits in any order of blocks and warps") {
  Backend backend = open_for("attention", PathChoice::portable);
  std::vector<std::vector<float>> results;
  for (const sim::Order order : {sim::Order::forward, sim::Order::reverse, sim::Order::shuffled}) {
    sim::set_order(order);
    results.push_back(Probe(backend).attention({131, 7}, {2, 1, 72}, DType::f32));
    results.push_back(Probe(backend).matmul());
  }
  sim::set_order(sim::Order::mixed);
  for (size_t i = 2; i < results.size(); ++i) CHECK((results[i] == results[i % 2]));
}

}  // namespace
}  // namespace temper
