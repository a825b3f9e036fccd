#pragma once

#include <map>
#include <memory>
#include <optional>

#include "kernels/cuda/cublaslt_api.hpp"
#include "temper/device/op_arguments.hpp"

namespace temper::cuda {

// Ops::matmul by cuBLASLt. What it cannot do is a LibraryError, and leaves c as it was.
class CublasLtMatmul {
 public:
  CublasLtMatmul(CublasLtApi api, cudaStream_t stream);

  const std::string& name() const { return api_.name; }
  void run(Tensor c, ConstTensor a, ConstTensor b, const MatmulOptions& options, Tensor workspace);

 private:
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

    Operand left;
    Operand right;
    Operand result;
    bool transpose_left;
    bool transpose_right;
    uint64_t workspace_bytes;
  };

  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> left;
    Owned<cublasLtMatrixLayout_t> right;
    Owned<cublasLtMatrixLayout_t> result;
    std::optional<cublasLtMatmulAlgo_t> algorithm;  // none if cuBLASLt has none
  };

  const Plan& plan_for(const Problem& problem);
  Owned<cublasLtMatmulDesc_t> make_operation(const Problem& problem) const;
  Owned<cublasLtMatrixLayout_t> make_layout(const Operand& operand) const;
  Owned<cublasLtMatmulPreference_t> make_preference(const Problem& problem) const;
  void expect(cublasStatus_t status, std::string_view call) const;

  CublasLtApi api_;
  cudaStream_t stream_;
  Owned<cublasLtHandle_t> handle_;
  std::map<Problem, Plan> plans_;
};

}  // namespace temper::cuda
