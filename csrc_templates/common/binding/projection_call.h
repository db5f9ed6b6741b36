// Checks a call of a kernel that takes a `Projection`.
#pragma once

#include <tvm/ffi/function.h>

#include <cmath>

#include "common/projection.h"
#include "common/tensor.h"

namespace cake {

// kPlain:         (x, weight, bias, out)
// kGated:         (x, gate_weight, up_weight, gate_bias, up_bias, ADJUSTMENTS, gate, up, out)
// kGatedBackward: (x, down_weight, gate, up, ADJUSTMENTS, gate_grad, up_grad, out)
// ADJUSTMENTS are gate_scale, alpha, limit and up_offset. They may be None, as may biases,
// forward's gate and up, and backward's out. The rows of inputs start at multiples of 16 bytes.
enum class Product { kPlain, kGated, kGatedBackward };

class ProjectionCall {
 public:
  ProjectionCall(Product product, Dtype dtype, DLDevice device, tvm::ffi::PackedArgs values)
      : dtype_(dlpack_type(dtype)), device_(device), values_(values) {
    const bool backward = product == Product::kGatedBackward;
    const int count = product == Product::kPlain ? 4 : backward ? 11 : 12;
    if (values.size() != count) {
      fail("TypeError", "expected %d arguments, got %d arguments", count, values.size());
    }
    const Tensor x("x", values[0]), weight("weight", values[1]);
    for (const Tensor& each : {x, weight}) each.expect_min_rank(2).expect_at_most(30, 30);
    if (x.width() % 8) x.refuse_shape("a multiple of 8 columns");
    const i64 features = backward ? weight.width() : weight.rows();
    args_.tokens = x.rows(), args_.features = features, args_.depth = x.width();
    args_.x = input(x, {args_.tokens, args_.depth});
    if (backward) {
      args_.weight[0] = input(weight, {args_.depth, features});
      for (int i : {0, 1})
        args_.projected[i] = input({i ? "up" : "gate", values[2 + i]}, result_shape());
    } else {
      read_weights(product == Product::kGated ? 2 : 1);
    }
    if (!backward || values[count - 1] != nullptr)
      args_.out = output({"out", values[count - 1]}, memory_);
    if (product == Product::kPlain) return;

    read_adjustments(count - 7);
    // The two may be halves of one tensor, so they are not compared with each other.
    for (int i = 0; i < 2 && (backward || values[count - 3] != nullptr); ++i) {
      OverlapCheck others = memory_;
      const char* const name = backward ? (i ? "up_grad" : "gate_grad") : i ? "up" : "gate";
      (backward ? gradient_ : args_.projected)[i] = output({name, values[count - 3 + i]}, others);
    }
  }

  const Projection& args() const { return args_; }
  Rows gradient(int i) const { return gradient_[i]; }
  bool has_aligned_results() const { return has_aligned_results_; }

 private:
  void read_weights(int count) {
    for (int i = 0; i < count; ++i) {
      args_.weight[i] =
          input({i ? "up_weight" : "weight", values_[1 + i]}, {args_.features, args_.depth});
      if (values_[1 + count + i] == nullptr) continue;
      const Tensor bias(i ? "up_bias" : "bias", values_[1 + count + i]);
      memory_.add_input(checked(bias, args_.features).expect_contiguous());
      args_.bias[i] = bias.data<u16>();
    }
  }

  void read_adjustments(int first) {
    const auto setting = [&](int i, float usual) {
      return values_[first + i] == nullptr ? usual : float(values_[first + i].cast<double>());
    };
    args_.adjustments = {setting(0, 1), setting(1, 1), setting(2, INFINITY), setting(3, 0)};
  }

  Dims result_shape() const { return {args_.tokens, args_.features}; }

  static bool is_aligned(Rows rows) {
    return (u64(rows.data) | rows.stride * sizeof(u16)) % 16 == 0;
  }

  const Tensor& checked(const Tensor& tensor, const Dims& shape) const {
    return tensor.expect_device(device_).expect_dtype({dtype_}).expect_shape(shape);
  }

  Rows input(const Tensor& tensor, const Dims& shape) {
    const Rows rows{checked(tensor, shape).expect_rows().data<u16>(), tensor.row_stride()};
    if (!is_aligned(rows)) {
      fail("ValueError", "%s must have rows that start at multiples of 16 bytes", tensor.name());
    }
    memory_.add_input(tensor);
    return rows;
  }

  Rows output(const Tensor& tensor, OverlapCheck& memory) {
    memory.add_output(checked(tensor, result_shape()).expect_separate_rows());
    const Rows rows{tensor.data<u16>(), tensor.row_stride()};
    has_aligned_results_ &= is_aligned(rows);
    return rows;
  }

  const DLDataType dtype_;
  const DLDevice device_;
  const tvm::ffi::PackedArgs values_;
  OverlapCheck memory_;
  Projection args_{};
  Rows gradient_[2]{};
  bool has_aligned_results_ = true;
};

}  // namespace cake
