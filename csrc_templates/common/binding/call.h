// Reads a call's arguments in order, each under its name, and checks the tensors among them.
#pragma once

#include <tvm/ffi/function.h>

#include <cmath>
#include <optional>

#include "common/adjustments.h"
#include "common/rows/strided.h"
#include "common/tensor.h"

namespace cake {

struct Argument {
  const char* name;
  tvm::ffi::AnyView value;

  bool given() const { return value != nullptr; }
  operator Tensor() const { return {name, value}; }

  template <class T>
  T as() const {
    if (const auto result = value.try_cast<T>()) return *result;
    fail("TypeError", "%s must be of type %s, got %s", name,
         tvm::ffi::TypeTraits<T>::TypeStr().c_str(), value.GetTypeKey().c_str());
  }

  template <class T>
  T value_or(T usual) const {
    return given() ? as<T>() : usual;
  }

  // For an input and for an output that the program has no use for.
  void expect_none(const char* reason, const char* error = "ValueError") const {
    if (given()) fail(error, "%s must be None %s", name, reason);
  }
  void expect_empty(const char* reason) const {
    if (given()) Tensor(name, value).expect_empty(reason);
  }
};

class Call {
 public:
  using Dtypes = std::initializer_list<DLDataType>;

  Call(DLDevice device, tvm::ffi::PackedArgs values) : device_(device), values_(values) {}

  int count() const { return values_.size(); }

  void expect_count(int count) const {
    if (values_.size() != count) {
      fail("TypeError", "expected %d arguments, got %d arguments", count, values_.size());
    }
  }

  Argument next(const char* name) { return at(taken_++, name); }
  Argument peek(const char* name) const { return at(taken_, name); }

  // (gate_scale, alpha, limit, up_offset), each of which may be None.
  Adjustments next_adjustments() {
    return {next("gate_scale").value_or(1.0f), next("alpha").value_or(1.0f),
            next("limit").value_or(INFINITY), next("up_offset").value_or(0.0f)};
  }

  // These check the device, the dtype and the shape, and leave the strides to the caller. Inputs
  // come first. An output may overlap no tensor before it but the one named `may_overlap`.
  Tensor input(const Tensor& tensor, Dtypes dtypes, const Dims& shape) {
    memory_.add_input(tensor.expect_device(device_).expect_dtype(dtypes).expect_shape(shape));
    return tensor;
  }
  Tensor output(const Tensor& tensor, Dtypes dtypes, const Dims& shape,
                const char* may_overlap = "") {
    tensor.expect_device(device_).expect_dtype(dtypes).expect_shape(shape);
    memory_.add_output(tensor, may_overlap);
    return tensor;
  }

  // The same for contiguous tensors.
  template <class T>
  T* dense_input(const Tensor& tensor, Dtypes dtypes, const Dims& shape) {
    return input(tensor, dtypes, shape).expect_contiguous().data<T>();
  }
  template <class T>
  T* dense_output(const Tensor& tensor, Dtypes dtypes, const Dims& shape) {
    return output(tensor, dtypes, shape).expect_contiguous().data<T>();
  }

  // The same for rows with up to two levels of stride. An output is like `source`, and may be it.
  StridedRows strided_input(const Tensor& tensor, DLDataType dtype, const Dims& shape) {
    return strided(input(tensor, {dtype}, shape));
  }
  StridedRows strided_output(const Tensor& tensor, const Tensor& source) {
    output(tensor, {source.dtype()}, source.shape(), tensor.is(source) ? source.name() : "");
    return strided(tensor.expect_separate_nested_rows());
  }

 private:
  Argument at(int index, const char* name) const {
    if (index >= values_.size()) fail("TypeError", "%s is missing", name);
    return {name, values_[index]};
  }

  static StridedRows strided(const Tensor& tensor) {
    const auto [inner_rows, stride, outer_rows, outer_stride] = tensor.expect_nested_rows();
    if (outer_rows == 1) return {tensor.data<u8>(), stride};
    return {tensor.data<u8>(), stride, outer_stride - inner_rows * stride,
            FastDivisor::of(inner_rows)};
  }

  const DLDevice device_;
  const tvm::ffi::PackedArgs values_;
  int taken_ = 0;
  OverlapCheck memory_;
};

}  // namespace cake
