#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>

#include "kernels/cuda/context.hpp"
#include "kernels/cuda/library_path.hpp"

namespace temper::cuda {

class CudnnAttention;

// Kernels::attention and attention_backward: cuDNN, with the portable kernel behind it.
// Both leave the same out and lse, so each call chooses for itself.
class Attention {
 public:
  explicit Attention(const CudaContext& context);  // runs the self-check, and waits for it
  ~Attention();

  void forward(Tensor out, Tensor lse, ConstTensor qkv, const Sequences& sequences, Heads heads, Tensor workspace);
  void backward(const AttentionGradients& d, ConstTensor dout, ConstTensor qkv, ConstTensor out, ConstTensor lse,
                const Sequences& sequences, Heads heads, Tensor workspace);

  PathInUse path() const { return path_.in_use(); }

 private:
  // Runs `call` if cuDNN should serve these tensors, qkv being the first. Returns whether it did.
  template <class Call>
  bool try_library(std::initializer_list<ConstTensor> tensors, const Sequences& sequences, Heads heads, Call call);

  CudaContext context_;
  LibraryPath path_;
  std::unique_ptr<CudnnAttention> library_;  // none if it is not to be used
  std::optional<std::string> window_fault_;  // why it is not to be used with a window
};

}  // namespace temper::cuda
