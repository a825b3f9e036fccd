#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "temper/core/dtype.hpp"
#include "temper/core/error.hpp"

namespace temper {

// Every tensor is a row-major matrix. A vector, written [n] in comments, is one row.
struct Shape {
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t elements() const { return rows * cols; }
  bool operator==(const Shape&) const = default;
};

// A view of memory that something else owns, usually on a device. A default one is "not given".
template <class Byte>
class TensorView {
 public:
  TensorView() = default;
  TensorView(Byte* data, DType dtype, Shape shape) : TensorView(data, dtype, shape, shape.cols) {}
  TensorView(Byte* data, DType dtype, Shape shape, int64_t stride)
      : data_(data), shape_(shape), stride_(stride), dtype_(dtype) {}

  // A Tensor is also a ConstTensor.
  template <class Other>
  TensorView(const TensorView<Other>& other,  // NOLINT(google-explicit-constructor)
             std::enable_if_t<std::is_convertible_v<Other*, Byte*>, int> /*unused*/ = 0)
      : TensorView(other.data(), other.dtype(), other.shape(), other.stride()) {}

  explicit operator bool() const { return data_ != nullptr; }

  Byte* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Shape shape() const { return shape_; }
  int64_t rows() const { return shape_.rows; }
  int64_t cols() const { return shape_.cols; }
  int64_t stride() const { return stride_; }  // in elements, from one row to the next
  int64_t elements() const { return shape_.elements(); }
  int64_t bytes() const { return elements() * size_of(dtype_); }  // without the gaps between rows
  bool contiguous() const { return stride_ == cols() || rows() <= 1; }

  template <class T>
  auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data_);
  }

  TensorView slice_rows(int64_t first, int64_t count) const {
    require(first >= 0 && count >= 0 && first + count <= rows(), "rows {}+{} of {}", first, count, rows());
    return {advanced(first * stride_), dtype_, {count, cols()}, stride_};
  }

  TensorView slice_cols(int64_t first, int64_t count) const {
    require(first >= 0 && count >= 0 && first + count <= cols(), "columns {}+{} of {}", first, count, cols());
    return {advanced(first), dtype_, {rows(), count}, stride_};
  }

  TensorView reshaped(Shape shape) const {
    require(contiguous() && shape.elements() == elements(), "cannot view [{}, {}] with stride {} as [{}, {}]", rows(),
            cols(), stride_, shape.rows, shape.cols);
    return {data_, dtype_, shape};
  }

  TensorView flat() const { return reshaped({1, elements()}); }

 private:
  // A part of a tensor that is not given is not given either.
  Byte* advanced(int64_t elements) const { return data_ != nullptr ? data_ + elements * size_of(dtype_) : nullptr; }

  Byte* data_ = nullptr;
  Shape shape_;
  int64_t stride_ = 0;
  DType dtype_ = DType::f32;
};

using Tensor = TensorView<std::byte>;
using ConstTensor = TensorView<const std::byte>;

}  // namespace temper
