#include "kernels/cuda/matmul_cublaslt.hpp"

#include <algorithm>
#include <bit>
#include <cfloat>

#include "kernels/cuda/shared_library.hpp"
#include "kernels/cuda/stopwatch.hpp"

namespace temper::cuda {
namespace {

// A step uses a few dozen plans, but the count of labelled tokens makes some of them new at every step.
constexpr size_t kMostMatmulPlans = 4096;
constexpr int kTimedChoices = 6;

// 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, …: four to each doubling.
int64_t top_of_bucket(int64_t count) {
  return round_up(count, std::max<int64_t>(16, static_cast<int64_t>(std::bit_floor<uint64_t>(count)) / 4));
}

// cuBLASLt 12.8 and 13.1 are reported to drop the terms past the last whole tile of 64, on Hopper and later, when they
// split the depth into more parts than there are such terms. A vocabulary of 32,001 would lose its last token.
bool splits_safely(int64_t depth) {
  constexpr int64_t kTile = 64;
  const int64_t most_parts = depth / kTile;
  return depth % kTile == 0 || most_parts <= depth % kTile;
}

}  // namespace

CublasLtMatmul::Operand CublasLtMatmul::Operand::of(ConstTensor tensor) {
  constexpr uintptr_t kBestAlignment = 256;
  return {.type = tensor.dtype() == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F,
          .rows = tensor.cols(),
          .cols = tensor.rows(),
          .leading = tensor.contiguous() ? tensor.cols() : tensor.stride(),  // a single row's stride may be anything
          .alignment = 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data()) | kBestAlignment)};
}

// On an H100, with bf16 inputs. No chip that we build for is faster.
double CublasLtMatmul::Problem::least_seconds() const {
  constexpr double kFlopsPerSecond = 1e15;
  constexpr double kBytesPerSecond = 3.35e12;
  const auto elements = [](const Operand& x) { return static_cast<double>(x.rows * x.cols); };
  const auto bytes = [&](const Operand& x) { return elements(x) * (x.type == CUDA_R_32F ? 4 : 2); };
  const auto depth = static_cast<double>(transpose_left ? left.rows : left.cols);
  return std::max(2 * elements(result) * depth / kFlopsPerSecond,
                  (bytes(left) + bytes(right) + bytes(result)) / kBytesPerSecond);
}

// Whether tokens are a product's outer size or its depth, they count the rows of our tensors, which are cuBLASLt's
// columns. A weight's sizes stay exact, since each is also the width of some operand.
CublasLtMatmul::Problem CublasLtMatmul::Problem::bucket() const {
  Problem rounded = *this;
  for (Operand* operand : {&rounded.left, &rounded.right, &rounded.result})
    operand->cols = top_of_bucket(operand->cols);
  return rounded;
}

// Read as column-major, each matrix is its transpose, and cᵀ = op(b)ᵀ · op(a)ᵀ. So b goes on the left.
CublasLtMatmul::Problem CublasLtMatmul::Call::problem() const {
  return {.left = Operand::of(b),
          .right = Operand::of(a),
          .result = Operand::of(c),
          .transpose_left = options.transpose_b,
          .transpose_right = options.transpose_a,
          .accumulate = options.accumulate,
          .may_split_depth = splits_safely(options.transpose_a ? a.rows() : a.cols()),
          .workspace_bytes = static_cast<uint64_t>(workspace.bytes())};
}

CublasLtMatmul::CublasLtMatmul(CublasLtApi api, cudaStream_t stream)
    : api_(std::move(api)), stream_(stream), handle_(nullptr, api_.destroy) {
  cublasLtHandle_t handle = nullptr;
  expect(api_.create(&handle), "cublasLtCreate");
  handle_.reset(handle);
}

void CublasLtMatmul::run(Tensor c, ConstTensor a, ConstTensor b, const MatmulOptions& options, Tensor workspace) {
  const Call call{c, a, b, options, workspace};
  Plan& plan = plan_for(call);
  if (plan.is_of_bucket) {
    if (queue(plan.algorithm.value(), plan, call) == CUBLAS_STATUS_SUCCESS) return;
    take_first_choice(plan, call.problem());  // passing the library's check is no promise that it runs
  }
  if (!plan.algorithm) {
    throw LibraryError("{} has no algorithm for {} [{}, {}] from {} [{}, {}] and [{}, {}]", name(), name_of(c.dtype()),
                       c.rows(), c.cols(), name_of(a.dtype()), a.rows(), a.cols(), b.rows(), b.cols());
  }
  expect(queue(*plan.algorithm, plan, call), "cublasLtMatmul");
}

// A plan follows from its problem and its bucket's winner, so one that is forgotten comes back the same.
CublasLtMatmul::Plan& CublasLtMatmul::plan_for(const Call& call) {
  const Problem problem = call.problem();
  if (const auto known = plans_.find(problem); known != plans_.end()) return known->second;
  if (plans_.size() == kMostMatmulPlans) plans_.clear();

  Plan plan{make_operation(problem), make_layout(problem.left), make_layout(problem.right),
            make_layout(problem.result)};
  if (timing_ && problem.least_seconds() >= api_.call_seconds) {
    auto winner = winners_.find(problem.bucket());
    if (winner == winners_.end()) winner = winners_.emplace(problem.bucket(), time_choices(plan, call)).first;
    plan.algorithm = winner->second;
    plan.is_of_bucket = plan.algorithm && suits(*plan.algorithm, plan, problem);
  }
  if (!plan.is_of_bucket) take_first_choice(plan, problem);
  return plans_.emplace(problem, std::move(plan)).first->second;
}

void CublasLtMatmul::take_first_choice(Plan& plan, const Problem& problem) const {
  const std::vector<Algorithm> choices = ask_heuristic(plan, problem, 1);
  plan.algorithm = choices.empty() ? std::nullopt : std::optional(choices.front());
  plan.is_of_bucket = false;
}

// Best first, by the library's estimate.
std::vector<CublasLtMatmul::Algorithm> CublasLtMatmul::ask_heuristic(const Plan& plan, const Problem& problem,
                                                                     int most) const {
  std::vector<cublasLtMatmulHeuristicResult_t> results(most);
  int found = 0;
  const cublasStatus_t status =
      api_.find_algorithms(handle_.get(), plan.operation.get(), plan.left.get(), plan.right.get(), plan.result.get(),
                           plan.result.get(), make_preference(problem).get(), most, results.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  expect(status, "cublasLtMatmulAlgoGetHeuristic");
  std::vector<Algorithm> choices;
  for (int i = 0; i < found; ++i) {
    if (results[i].state == CUBLAS_STATUS_SUCCESS) choices.push_back(results[i].algo);
  }
  return choices;
}

// Trials run on the call's own tensors, since the plan has no room for another c. Their scale is 2⁻¹²⁶: at 0 a library
// may skip the product, and at this it does all the work, while what it adds to c is some 90 bits below the last
// that the real product will leave there.
std::optional<CublasLtMatmul::Algorithm> CublasLtMatmul::time_choices(const Plan& plan, Call trial) const {
  const std::vector<Algorithm> choices = ask_heuristic(plan, trial.problem(), kTimedChoices);
  if (choices.size() < 2) return std::nullopt;
  trial.options.scale = FLT_MIN;
  const std::optional<size_t> fastest = find_fastest(
      stream_, choices.size(), [&](size_t i) { return queue(choices[i], plan, trial) == CUBLAS_STATUS_SUCCESS; });
  return fastest ? std::optional(choices[*fastest]) : std::nullopt;
}

bool CublasLtMatmul::suits(const Algorithm& algorithm, const Plan& plan, const Problem& problem) const {
  cublasLtMatmulHeuristicResult_t needs{};
  return api_.check_algorithm(handle_.get(), plan.operation.get(), plan.left.get(), plan.right.get(), plan.result.get(),
                              plan.result.get(), &algorithm, &needs) == CUBLAS_STATUS_SUCCESS &&
         needs.workspaceSize <= problem.workspace_bytes;
}

cublasStatus_t CublasLtMatmul::queue(const Algorithm& algorithm, const Plan& plan, const Call& call) const {
  const float beta = call.options.accumulate ? 1 : 0;  // at 0, c is not read
  return api_.matmul(handle_.get(), plan.operation.get(), &call.options.scale, call.b.data(), plan.left.get(),
                     call.a.data(), plan.right.get(), &beta, call.c.data(), plan.result.get(), call.c.data(),
                     plan.result.get(), &algorithm, call.workspace.data(), call.workspace.bytes(), stream_);
}

CublasLtMatmul::Owned<cublasLtMatmulDesc_t> CublasLtMatmul::make_operation(const Problem& problem) const {
  cublasLtMatmulDesc_t operation = nullptr;
  // Plain 32F never rounds inputs to TF32.
  expect(api_.create_operation(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "cublasLtMatmulDescCreate");
  Owned<cublasLtMatmulDesc_t> owned(operation, api_.destroy_operation);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, bool transpose) {
    const int32_t value = transpose ? CUBLAS_OP_T : CUBLAS_OP_N;
    expect(api_.set_operation(operation, attribute, &value, sizeof value), "cublasLtMatmulDescSetAttribute");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, problem.transpose_left);
  set(CUBLASLT_MATMUL_DESC_TRANSB, problem.transpose_right);
  return owned;
}

CublasLtMatmul::Owned<cublasLtMatrixLayout_t> CublasLtMatmul::make_layout(const Operand& operand) const {
  cublasLtMatrixLayout_t layout = nullptr;
  expect(api_.create_layout(&layout, operand.type, operand.rows, operand.cols, operand.leading),
         "cublasLtMatrixLayoutCreate");
  return {layout, api_.destroy_layout};
}

CublasLtMatmul::Owned<cublasLtMatmulPreference_t> CublasLtMatmul::make_preference(const Problem& problem) const {
  cublasLtMatmulPreference_t preference = nullptr;
  expect(api_.create_preference(&preference), "cublasLtMatmulPreferenceCreate");
  Owned<cublasLtMatmulPreference_t> owned(preference, api_.destroy_preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    expect(api_.set_preference(preference, attribute, &value, sizeof value), "cublasLtMatmulPreferenceSetAttribute");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_bytes);
  // The other schemes would round the partial sums of a split K to the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      static_cast<uint32_t>(problem.may_split_depth ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                                                    : CUBLASLT_REDUCTION_SCHEME_NONE));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.left.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.right.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.result.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.result.alignment);
  return owned;
}

void CublasLtMatmul::expect(cublasStatus_t status, std::string_view call) const {
  if (status != CUBLAS_STATUS_SUCCESS) throw LibraryError("{}: {} gave {}", name(), call, api_.status_name(status));
}

}  // namespace temper::cuda
