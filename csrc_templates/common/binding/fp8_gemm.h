// Reads the calls of block-scaled GEMMs. With M tokens, K columns and N features:
//   linear:      (x [M, K], x_scales, weight [N, K], scales, bias [N], ORDER, out [M, N])
//   gate_up:     (x, x_scales, weight, scales, up_weight, up_scales, bias, up_bias, ORDER,
//                 ADJUSTMENTS, gate, up, out, out_scales)
//   gates_grad:  (x, x_scales, weight, scales, gate, up, weights, ORDER, ADJUSTMENTS, weights_grad,
//                 gate_grad, up_grad, out)
// A grouped form has the ORDER that `read_order` takes, a result for each of its rows, and weights,
// scales and biases for each expert. A bias, gate_up's gate and up, and gates_grad's `out` may be
// None. Scales are FP32, with any strides. Rows are dense, and start at multiples of 16 bytes.
#pragma once

#include "common/binding/grouped.h"
#include "common/gemm/fp8.h"
#include "common/launcher.h"

namespace cake::gemm {

inline Fp8Form fp8_form_of(const Program& program) {
  return {fp8_stage_named(program.word("stage").c_str()), program.flag("grouped"),
          program.dtype("dtype")};
}

class Fp8Reader {
 public:
  // For a kernel that `streams`, x may be 16-bit values with no scales, and gate_up's result is.
  Fp8Reader(const Fp8Form& form, Call& call, bool streams)
      : form_(form), call_(call), streams_(streams), dtype_(dlpack_type(form.dtype)) {}

  std::optional<Fp8Args> read() {
    const int dense_count = form_.stage == Fp8Stage::kLinear ? 6 : form_.is_gate_up() ? 16 : 15;
    call_.expect_count(dense_count + form_.grouped + form_.gathers());
    read_tokens();
    read_sizes(call_.peek("weight"));
    read_weight(0, "weight", "scales");
    if (form_.stage == Fp8Stage::kLinear) read_linear();
    if (form_.stage == Fp8Stage::kGateUp) read_gate_up();
    if (form_.stage == Fp8Stage::kGatesGrad) read_gates_grad();
    if (mlp_.tokens == 0) return {};
    return args_;
  }

 private:
  void read_linear() {
    read_bias(0, "bias");
    read_rows();
    mlp_.out = output(call_.next("out"), dtype_);
  }

  void read_gate_up() {
    read_weight(1, "up_weight", "up_scales");
    read_bias(0, "bias");
    read_bias(1, "up_bias");
    read_rows();
    mlp_.adjustments = call_.next_adjustments();
    const Argument gate = call_.next("gate"), up = call_.next("up");
    if (gate.given()) read_halves(gate, up, mlp_.projected);
    mlp_.out = output(call_.next("out"), streams_ ? dtype_ : kE4M3);
    const Argument scales = call_.next("out_scales");
    if (streams_) return scales.expect_none("since the result is not quantized");
    const Tensor written = call_.output(scales, {kFloat32}, {mlp_.tokens, blocks(mlp_.features)});
    args_.scales.out = grid_of(written.expect_separate_elements());
  }

  void read_gates_grad() {
    const Tensor gate = call_.next("gate"), up = call_.next("up"), weights = call_.next("weights");
    read_rows();
    mlp_.projected[0] = rows_of(call_.input(gate, {dtype_}, result_shape()));
    mlp_.projected[1] = rows_of(call_.input(up, {dtype_}, result_shape()));
    args_.weights = call_.dense_input<float>(weights, {kFloat32}, mlp_.tokens);
    mlp_.adjustments = call_.next_adjustments();
    const Dims parts(mlp_.tokens, ceil_div(mlp_.features, kWeightGradCols));
    args_.weights_grad = call_.dense_output<float>(call_.next("weights_grad"), {kFloat32}, parts);
    const Argument gate_grad = call_.next("gate_grad"), up_grad = call_.next("up_grad");
    read_halves(gate_grad, up_grad, mlp_.gradient);
    if (const Argument out = call_.next("out"); out.given()) mlp_.out = output(out, dtype_);
  }

  void read_tokens() {
    const Tensor x = call_.next("x");
    const Argument scales = call_.next("x_scales");
    const i64 tokens = x.expect_min_rank(2).expect_at_most(30, 30).rows(), depth = x.width();
    if (depth == 0 || depth % 16) x.refuse_shape("a positive multiple of 16 columns");
    args_.size.m = args_.order.tokens = mlp_.tokens = tokens;
    args_.size.k = depth / 2, mlp_.depth = depth;
    const bool is_codes = scales.given() || !streams_;
    mlp_.x = rows_of(call_.input(x, {is_codes ? kE4M3 : dtype_}, {tokens, depth}));
    if (is_codes)
      args_.scales.a = grid_of(call_.input(scales, {kFloat32}, {tokens, blocks(depth)}));
  }

  void read_sizes(const Tensor& weight) {
    const i64 features = weight.expect_min_rank(2 + form_.grouped).size(form_.grouped);
    if (features == 0 || features % 8 || features > 1 << 30)
      weight.refuse_shape("a positive multiple of 8 rows, up to 2^30");
    args_.size.n = mlp_.features = features;
    if (form_.grouped) args_.order.experts = expect_experts(weight, weight.size(0));
  }

  void read_weight(int which, const char* name, const char* scales_name) {
    const Tensor weight = per_expert(call_.next(name), kE4M3, {mlp_.features, mlp_.depth});
    const i64 expert_bytes = expert_stride(weight);
    if (which > 0 && expert_bytes != 2 * args_.expert_stride)
      fail("ValueError", "%s must have its experts as far apart as weight has", name);
    mlp_.weight[which] = aligned(weight, weight.stride(form_.grouped), expert_bytes);
    args_.expert_stride = expert_bytes / 2;
    const Dims squares(blocks(mlp_.features), blocks(mlp_.depth));
    args_.scales.b[which] = grid_of(per_expert(call_.next(scales_name), kFloat32, squares));
  }

  void read_bias(int which, const char* name) {
    const Argument given = call_.next(name);
    if (!given.given()) return;
    const Tensor bias = per_expert(given, dtype_, mlp_.features).expect_dense_rows();
    const u64 stride = expert_stride(bias);
    if (stride * args_.order.experts >> 32 || (mlp_.bias[0] && stride != args_.bias_stride))
      fail("ValueError", "%s must span under 2^32 values, with the strides of any other bias",
           name);
    mlp_.bias[which] = bias.data<u16>(), args_.bias_stride = stride;
  }

  void read_rows() {
    if (form_.grouped) read_order(call_, form_.gathers(), args_);
  }

  // They may be halves of one tensor, whose ranges in memory interleave.
  void read_halves(const Argument& gate, const Argument& up, Rows (&halves)[2]) {
    halves[0] = output(gate, dtype_);
    halves[1] = output(up, dtype_, gate.name);
  }

  Tensor per_expert(const Tensor& tensor, DLDataType dtype, const Dims& shape) {
    return call_.input(tensor, {dtype}, form_.grouped ? Dims(args_.order.experts, shape) : shape);
  }
  i64 expert_stride(const Tensor& tensor) const {
    return args_.order.experts > 1 ? tensor.stride(0) : 0;
  }

  Rows output(const Tensor& tensor, DLDataType dtype, const char* may_overlap = "") {
    return rows_of(
        call_.output(tensor, {dtype}, result_shape(), may_overlap).expect_separate_rows());
  }

  static Rows rows_of(const Tensor& matrix) {
    return aligned(matrix, matrix.row_stride() * matrix.dtype().bits / 8);
  }

  static Rows aligned(const Tensor& tensor, i64 row_bytes, i64 expert_bytes = 0) {
    u16* const data = tensor.expect_dense_rows().data<u16>();
    if ((u64(data) | row_bytes | expert_bytes) % 16 || row_bytes >> 32) {
      fail("ValueError", "%s must have rows that start at multiples of 16 bytes, under 4 GiB apart",
           tensor.name());
    }
    return {data, row_bytes / 2};
  }

  static ScaleGrid grid_of(const Tensor& scales) {
    const auto stride = [&](int i) -> u32 {
      if (i < 0 || scales.size(i) < 2) return 0;
      if (u64(scales.stride(i)) >> 32)
        fail("ValueError", "%s must have strides from 0 to 2^32 - 1", scales.name());
      return scales.stride(i);
    };
    const int last = scales.rank() - 1;
    return {scales.data<float>(), stride(last - 2), stride(last - 1), stride(last)};
  }

  static i64 blocks(i64 count) { return ceil_div(count, kScaleBlock); }
  Dims result_shape() const { return {mlp_.tokens, mlp_.features}; }

  const Fp8Form& form_;
  Call& call_;
  const bool streams_;
  const DLDataType dtype_;
  Fp8Args args_{};
  Projection& mlp_ = args_.mlp;
};

}  // namespace cake::gemm
