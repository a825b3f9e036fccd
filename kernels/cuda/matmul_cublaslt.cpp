#include "kernels/cuda/matmul_cublaslt.hpp"

#include <bit>

#include "kernels/cuda/shared_library.hpp"

namespace temper::cuda {
namespace {

// A step uses a few dozen plans, but the count of labelled tokens makes some of them new at every step.
constexpr size_t kMostMatmulPlans = 4096;

}  // namespace

CublasLtMatmul::Operand CublasLtMatmul::Operand::of(ConstTensor tensor) {
  constexpr uintptr_t kBestAlignment = 256;
  return {.type = tensor.dtype() == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F,
          .rows = tensor.cols(),
          .cols = tensor.rows(),
          .leading = tensor.contiguous() ? tensor.cols() : tensor.stride(),  // a single row's stride may be anything
          .alignment = 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data()) | kBestAlignment)};
}

CublasLtMatmul::CublasLtMatmul(CublasLtApi api, cudaStream_t stream)
    : api_(std::move(api)), stream_(stream), handle_(nullptr, api_.destroy) {
  cublasLtHandle_t handle = nullptr;
  expect(api_.create(&handle), "cublasLtCreate");
  handle_.reset(handle);
}

// Read as column-major, each matrix is its transpose, and cᵀ = op(b)ᵀ · op(a)ᵀ. So b goes on the left.
void CublasLtMatmul::run(Tensor c, ConstTensor a, ConstTensor b, const MatmulOptions& options, Tensor workspace) {
  const Plan& plan = plan_for({Operand::of(b), Operand::of(a), Operand::of(c), options.transpose_b, options.transpose_a,
                               static_cast<uint64_t>(workspace.bytes())});
  if (!plan.algorithm) {
    throw LibraryError("{} has no algorithm for {} [{}, {}] from {} [{}, {}] and [{}, {}]", name(), name_of(c.dtype()),
                       c.rows(), c.cols(), name_of(a.dtype()), a.rows(), a.cols(), b.rows(), b.cols());
  }
  const float beta = options.accumulate ? 1 : 0;  // at 0, c is not read
  expect(api_.matmul(handle_.get(), plan.operation.get(), &options.scale, b.data(), plan.left.get(), a.data(),
                     plan.right.get(), &beta, c.data(), plan.result.get(), c.data(), plan.result.get(),
                     &*plan.algorithm, workspace.data(), workspace.bytes(), stream_),
         "cublasLtMatmul");
}

// Takes the heuristic's first choice. Nothing is timed, so a run picks the same algorithms every time.
const CublasLtMatmul::Plan& CublasLtMatmul::plan_for(const Problem& problem) {
  if (const auto known = plans_.find(problem); known != plans_.end()) return known->second;
  if (plans_.size() == kMostMatmulPlans) plans_.clear();

  Plan plan{make_operation(problem), make_layout(problem.left), make_layout(problem.right),
            make_layout(problem.result)};
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      api_.find_algorithms(handle_.get(), plan.operation.get(), plan.left.get(), plan.right.get(), plan.result.get(),
                           plan.result.get(), make_preference(problem).get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) {
    expect(status, "cublasLtMatmulAlgoGetHeuristic");
    if (found > 0 && best.state == CUBLAS_STATUS_SUCCESS) plan.algorithm = best.algo;
  }
  return plans_.emplace(problem, std::move(plan)).first->second;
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
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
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
