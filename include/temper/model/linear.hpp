#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "temper/model/base_weight.hpp"
#include "temper/model/pass.hpp"

namespace temper {

// A product's inner dimension, once adapters with so many ranks in all are folded into it: see Linear.
int64_t folded_depth(int64_t depth, int64_t ranks, DType dtype);

// One or more projections of the same input, stacked into one matrix W. With LoRA, each targeted projection i adds
// scale · dropout(x) · Aᵢᵀ · Bᵢᵀ to its columns of the output.
//
// Under tensor parallelism a rank has some of the outputs, and backward sums dL/dx over the group; or it has some of
// the inputs, and forward sums y. An adapter is cut where W is, so it needs no collective of its own.
//
// Where the device folds adapters, their rank joins the inner dimension of the two large products, so that each of
// y and dx is written once:  y = [x | u] · [W | B]ᵀ, with the Bᵢ on a block diagonal;  dx = [dy | du] · [W ; A].
// x, dy and W have margins for that, into which the small matrices are copied at each use.
class Linear {
 public:
  struct Projection {
    std::string_view name;  // "q_proj"
    Cut width;
  };

  struct Layout {
    Cut in;
    std::vector<Projection> projections;
    bool bias = false;
  };

  // What backward needs from forward. The op before this layer writes `x`.
  struct Input {
    Tensor x;  // [N, in], with x_margin()
    Tensor u;  // [N, u_width()]: scale · dropout(x) · Aᵢᵀ, side by side
  };

  // `name` is a literal, for ranges. `scope` is the module that holds the projections: "model.layers.0.mlp".
  Linear(ParameterStore& store, const ModelSpec& spec, std::string_view name, const std::string& scope,
         const Layout& layout);

  int64_t u_width() const { return a_ != nullptr ? a_->spec.shape().rows : 0; }

  // The spare elements that must follow each row of x and of dy, and that this layer overwrites.
  int64_t x_margin() const { return x_margin_; }
  int64_t dy_margin() const { return dy_margin_; }

  // Overwrites input.u and, if it is given, y = x · Wᵀ + bias + the adapters' terms.
  void forward(Ops& ops, const Pass& pass, Tensor y, const Input& input) const;

  // Adds to the gradients of whatever trains here. Returns dL/dx, or nothing if no earlier weight trains.
  Buffer backward(Ops& ops, const Pass& pass, Tensor dy, const Input& input) const;

 private:
  struct Output {
    int64_t first_column;
    int64_t width;
    int64_t first_u = 0;           // its adapter's first column in u, and first row in A
    const Parameter* b = nullptr;  // [width, rank]; none without an adapter
    uint64_t dropout_site = 0;     // tells its mask from every other adapter's
  };

  void declare_adapters(ParameterStore& store, const ModelSpec& spec, const std::string& scope, const Layout& layout);
  void project_down(Ops& ops, const Pass& pass, const Input& input) const;
  void project_up(Ops& ops, Tensor y, ConstTensor u) const;
  void project_up_backward(Ops& ops, Tensor du, ConstTensor dy, ConstTensor u) const;
  void multiply_folded(Ops& ops, Tensor y, const Input& input) const;
  void multiply_folded_backward(Ops& ops, Tensor dx, Tensor dy, ConstTensor du) const;
  void project_down_backward(Ops& ops, const Pass& pass, Tensor dx, ConstTensor du, ConstTensor x) const;
  bool drops(const Pass& pass) const { return dropout_ > 0 && pass.dropout_key; }
  DropoutMask mask(const Pass& pass, const Output& output) const;

  std::string_view name_;
  const Communicator& tensor_group_;
  Cut in_;
  bool input_needs_gradient_;
  int64_t x_margin_;   // where u joins x, or 0
  int64_t dy_margin_;  // where du joins dy, or 0
  BaseWeight weight_;
  const Parameter* bias_ = nullptr;
  std::vector<Output> outputs_;
  const Parameter* a_ = nullptr;  // every Aᵢ, stacked; none without adapters
  int64_t rank_ = 0;
  float scale_ = 0;
  float dropout_ = 0;
};

}  // namespace temper
