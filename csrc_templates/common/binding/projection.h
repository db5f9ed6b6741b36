// Reads the calls of kernels that take a `Projection`. A bias may be None. The rows of inputs must
// start at multiples of 16 bytes.
#pragma once

#include "common/binding/call.h"
#include "common/projection.h"

namespace cake {

class ProjectionReader {
 public:
  ProjectionReader(Call& call, Dtype dtype) : call_(call), dtype_(dlpack_type(dtype)) {}

  // (x, weight, bias, out)
  std::optional<Projection> plain() {
    call_.expect_count(4);
    read_factors(false);
    args_.bias[0] = bias(call_.next("bias"));
    args_.out = output(call_.next("out"));
    return result();
  }

  // (x, weight, up_weight, bias, up_bias, ADJUSTMENTS, gate, up, out). gate and up may be None.
  std::optional<Projection> gated() {
    call_.expect_count(12);
    read_factors(false);
    args_.weight[1] = input(call_.next("up_weight"), {args_.features, args_.depth});
    args_.bias[0] = bias(call_.next("bias"));
    args_.bias[1] = bias(call_.next("up_bias"));
    args_.adjustments = call_.next_adjustments();
    const Argument gate = call_.next("gate"), up = call_.next("up");
    if (gate.given()) read_halves(gate, up, args_.projected);
    args_.out = output(call_.next("out"));
    return result();
  }

  // (x, down_weight, gate, up, ADJUSTMENTS, gate_grad, up_grad, out). out may be None.
  std::optional<Projection> gated_backward() {
    call_.expect_count(11);
    read_factors(true);
    args_.projected[0] = input(call_.next("gate"), {args_.tokens, args_.features});
    args_.projected[1] = input(call_.next("up"), {args_.tokens, args_.features});
    args_.adjustments = call_.next_adjustments();
    const Argument gate_grad = call_.next("gate_grad"), up_grad = call_.next("up_grad");
    read_halves(gate_grad, up_grad, args_.gradient);
    if (const Argument out = call_.next("out"); out.given()) args_.out = output(out);
    return result();
  }

  bool has_aligned_outputs() const { return has_aligned_outputs_; }

 private:
  static bool is_aligned(Rows rows) {
    return (u64(rows.data) | rows.stride * sizeof(u16)) % 16 == 0;
  }

  void read_factors(bool transposed) {
    const Tensor x = call_.next("x"), weight = call_.next("weight");
    for (const Tensor& each : {x, weight}) each.expect_min_rank(2).expect_at_most(30, 30);
    if (x.width() % 8) x.refuse_shape("a multiple of 8 columns");
    const i64 features = transposed ? weight.width() : weight.rows(), depth = x.width();
    args_.tokens = x.rows(), args_.features = features, args_.depth = depth;
    args_.x = input(x, {args_.tokens, depth});
    args_.weight[0] = input(weight, transposed ? Dims(depth, features) : Dims(features, depth));
  }

  // They may be halves of one tensor, whose ranges in memory interleave.
  void read_halves(const Argument& gate, const Argument& up, Rows (&halves)[2]) {
    halves[0] = output(gate);
    halves[1] = output(up, gate.name);
  }

  const u16* bias(const Argument& bias) {
    return bias.given() ? call_.dense_input<u16>(bias, {dtype_}, args_.features) : nullptr;
  }

  Rows input(const Tensor& tensor, const Dims& shape) {
    const Rows rows{call_.input(tensor, {dtype_}, shape).expect_rows().data<u16>(),
                    tensor.row_stride()};
    if (is_aligned(rows)) return rows;
    fail("ValueError", "%s must have rows that start at multiples of 16 bytes", tensor.name());
  }

  Rows output(const Tensor& tensor, const char* may_overlap = "") {
    call_.output(tensor, {dtype_}, {args_.tokens, args_.features}, may_overlap);
    const Rows rows{tensor.expect_separate_rows().data<u16>(), tensor.row_stride()};
    has_aligned_outputs_ &= is_aligned(rows);
    return rows;
  }

  std::optional<Projection> result() const {
    if (args_.tokens == 0 || args_.features == 0) return {};
    return args_;
  }

  Call& call_;
  const DLDataType dtype_;
  Projection args_{};
  bool has_aligned_outputs_ = true;
};

}  // namespace cake
