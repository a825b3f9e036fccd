#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/cuda/cublaslt_api.hpp"
#include "temper/device/op_arguments.hpp"

namespace temper::cuda {

// Ops::matmul by cuBLASLt. What it cannot do is a LibraryError, and leaves c as it was.
class CublasLtMatmul {
 public:
  CublasLtMatmul(CublasLtApi api, cudaStream_t stream);

  const std::string& name() const { return api_.name; }
  void run(Tensor c, ConstTensor a, ConstTensor b, const MatmulOptions& options, Tensor workspace);

  // Until this call, each product takes the heuristic's first choice. After it, the first product of each bucket of
  // sizes times a few choices and waits for the stream. Either way, the same product always takes the same algorithm.
  void start_timing() { timing_ = true; }

 private:
  using Algorithm = cublasLtMatmulAlgo_t;

  template <class Pointer>
  using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

  // As cuBLASLt sees it: column-major, and so our matrix transposed.
  struct Operand {
    static Operand of(ConstTensor tensor);
    auto operator<=>(const Operand&) const = default;

    cudaDataType_t type;
    int64_t rows;
    int64_t cols;
    int64_t leading;
    uint32_t alignment;  // of the address, in bytes
  };

  // Everything that the choice of algorithm depends on.
  struct Problem {
    auto operator<=>(const Problem&) const = default;
    double least_seconds() const;
    Problem bucket() const;

    Operand left;
    Operand right;
    Operand result;
    bool transpose_left;
    bool transpose_right;
    bool accumulate;
    bool may_split_depth;
    uint64_t workspace_bytes;
  };

  struct Call {
    Problem problem() const;

    Tensor c;
    ConstTensor a;
    ConstTensor b;
    MatmulOptions options;
    Tensor workspace;
  };

  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> left;
    Owned<cublasLtMatrixLayout_t> right;
    Owned<cublasLtMatrixLayout_t> result;
    std::optional<Algorithm> algorithm;  // none if cuBLASLt has none
    bool is_of_bucket = false;           // the algorithm won a timing, perhaps at another size
  };

  Plan& plan_for(const Call& call);
  void take_first_choice(Plan& plan, const Problem& problem) const;
  std::vector<Algorithm> ask_heuristic(const Plan& plan, const Problem& problem, int most) const;
  std::optional<Algorithm> time_choices(const Plan& plan, Call trial) const;
  bool suits(const Algorithm& algorithm, const Plan& plan, const Problem& problem) const;
  cublasStatus_t queue(const Algorithm& algorithm, const Plan& plan, const Call& call) const;

  Owned<cublasLtMatmulDesc_t> make_operation(const Problem& problem) const;
  Owned<cublasLtMatrixLayout_t> make_layout(const Operand& operand) const;
  Owned<cublasLtMatmulPreference_t> make_preference(const Problem& problem) const;
  void expect(cublasStatus_t status, std::string_view call) const;

  CublasLtApi api_;
  cudaStream_t stream_;
  Owned<cublasLtHandle_t> handle_;
  bool timing_ = false;
  std::map<Problem, Plan> plans_;
  std::map<Problem, std::optional<Algorithm>> winners_;  // by bucket, and never forgotten; none if nothing was timed
};

}  // namespace temper::cuda
