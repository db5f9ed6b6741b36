// Checks a call of a kernel that takes a `Projection`.
#pragma once

#include <tvm/ffi/function.h>

#include <cmath>

#include "common/projection.h"
#include "common/tensor.h"

namespace cake {

// Gated: (x, gate_weight, up_weight, gate_bias, up_bias, gate_scale, alpha, limit, up_offset,
//         gate, up, out)
// Plain: (x, weight, bias, out)
// Biases, adjustments, gate and up may be None. Rows of x and of the weights start at multiples of
// 16 bytes.
class ProjectionCall {
 public:
  ProjectionCall(bool gated, Dtype dtype, DLDevice device, tvm::ffi::PackedArgs values)
      : dtype_(dlpack_type(dtype)), device_(device) {
    const int weights = gated ? 2 : 1, count = gated ? 12 : 4;
    if (values.size() != count) {
      fail("TypeError", "expected %d arguments, got %d arguments", count, values.size());
    }
    const Tensor x("x", values[0]);
    const i64 tokens = x.expect_min_rank(2).rows(), depth = x.width();
    const i64 features = Tensor("weight", values[1]).expect_min_rank(2).rows();
    if (greater(tokens, greater(features, depth)) > 1 << 30 || depth % 8) {
      x.refuse_shape("a multiple of 8 columns, and like the weights no size above 2^30");
    }
    args_.tokens = tokens, args_.features = features, args_.depth = depth;
    args_.x = input(x, {tokens, depth});
    for (int i = 0; i < weights; ++i) {
      args_.weight[i] = input({i ? "up_weight" : "weight", values[1 + i]}, {features, depth});
      if (values[1 + weights + i] == nullptr) continue;
      const Tensor bias(i ? "up_bias" : "bias", values[1 + weights + i]);
      memory_.add_input(checked(bias, features).expect_contiguous());
      args_.bias[i] = bias.data<u16>();
    }
    const Tensor out("out", values[count - 1]);
    memory_.add_output(out);
    args_.out = rows(out, {tokens, features});
    if (!gated) return;

    const auto setting = [&](int i, float usual) {
      return values[i] == nullptr ? usual : float(values[i].cast<double>());
    };
    args_.adjustments = {setting(5, 1), setting(6, 1), setting(7, INFINITY), setting(8, 0)};
    // The two may be halves of one tensor, so they are not compared with each other.
    for (int i = 0; i < 2 && values[9] != nullptr; ++i) {
      const Tensor projected(i ? "up" : "gate", values[9 + i]);
      OverlapCheck(memory_).add_output(projected);
      args_.projected[i] = rows(projected, {tokens, features});
    }
  }

  const Projection& args() const { return args_; }

 private:
  const Tensor& checked(const Tensor& tensor, const Dims& shape) const {
    return tensor.expect_device(device_).expect_dtype({dtype_}).expect_shape(shape);
  }

  Rows rows(const Tensor& tensor, const Dims& shape) const {
    return {checked(tensor, shape).expect_rows().data<u16>(), tensor.row_stride()};
  }

  Rows input(const Tensor& tensor, const Dims& shape) {
    const Rows result = rows(tensor, shape);
    if ((u64(result.data) | result.stride * sizeof(u16)) % 16) {
      fail("ValueError", "%s must have rows that start at multiples of 16 bytes", tensor.name());
    }
    memory_.add_input(tensor);
    return result;
  }

  DLDataType dtype_;
  DLDevice device_;
  OverlapCheck memory_;
  Projection args_{};
};

}  // namespace cake
