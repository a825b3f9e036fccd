#include "temper/device/backend.hpp"

namespace temper {
namespace {

void pending() { require(false, "this back end lacks the op"); }

}  // namespace

void Kernels::add(Tensor, ConstTensor) { pending(); }
void Kernels::add_bias(Tensor, ConstTensor) { pending(); }
void Kernels::add_column_sums(Tensor, ConstTensor, Tensor) { pending(); }
void Kernels::head_norm(Tensor, Tensor, const HeadNormWeights<ConstTensor>&, Heads, float) { pending(); }
void Kernels::head_norm_backward(Tensor, const HeadNormWeights<Tensor>&, ConstTensor,
                                 const HeadNormWeights<ConstTensor>&, Heads, float, Tensor) {
  pending();
}
void Kernels::nf4_quantize(Tensor, Tensor, ConstTensor) { pending(); }
void Kernels::nf4_nest_scales(Tensor, Tensor, ConstTensor, Tensor) { pending(); }
void Kernels::nf4_dequantize(Tensor, const Nf4Values&) { pending(); }

}  // namespace temper
