// Reads a call. With E experts, T tokens, R rows, H hidden and I intermediate columns, and N for
// the 2I or I that the first weight projects to:
//   gate_up:     (x [T, H], weight [E, N, H], bias [E, N], ends, slots, ADJUSTMENTS,
//                 projected [R, N], out [R, I])
//   down:        (x [R, I], weight [E, H, I], bias [E, H], ends, out [R, H])
//   gates_grad:  (x [T, H], weight [E, H, I], projected, weights [R], ends, slots, ADJUSTMENTS,
//                 weights_grad [R, parts], projected_grad, out [R, I])
//   x_grad:      (x [R, N], weight [E, N, H], ends, out [R, H])
//   gate_up_weight_grad:  (x [T, H], sorted [R, N], ends, slots, out [E, N, H])
//   down_weight_grad:     (x [T, H], sorted [R, I], ends, slots, out [E, H, I])
// A bias, gate_up's `projected` and gates_grad's `out` may be None. Widths are multiples of 8.
// Stacks have dense rows or, with `transposed`, dense columns; all else is contiguous.
#pragma once

#include "common/binding/grouped.h"
#include "moe_experts/problem.h"

namespace cake::moe_experts {

class Reader {
 public:
  Reader(const Form& form, Call& call)
      : form_(form), call_(call), dtype_(dlpack_type(form.dtype)) {}

  Args read() {
    const Tensor x = call_.next("x");
    mlp_.depth = expect_width(x, x.expect_min_rank(2).expect_at_most(30, 20).width());
    mlp_.x = input(x, x.rows(), x.width());
    args_.order.tokens = x.rows();
    if (form_.stage == Stage::kGateUp) read_gate_up();
    if (form_.stage == Stage::kGatesGrad) read_gates_grad();
    if (!form_.gathers()) read_product();
    if (form_.makes_weight_grad()) read_weight_grad();
    return args_;
  }

 private:
  void read_gate_up() {
    call_.expect_count(11);
    const Tensor weight = read_weight(false);
    const u32 n = args_.size.n, width = mlp_.features = expect_width(weight, n / parts());
    read_bias(n);
    read_order();
    mlp_.adjustments = call_.next_adjustments();
    if (const Argument projected = call_.next("projected"); projected.given())
      split(output(projected, rows(), n), mlp_.projected);
    mlp_.out = output(call_.next("out"), rows(), width);
    if (form_.gates() != Gates::kHalves) return;
    args_.size.n = width;
    mlp_.weight[1] = {mlp_.weight[0].data + width * weight.stride(1), mlp_.weight[0].stride};
    if (mlp_.bias[0]) mlp_.bias[1] = mlp_.bias[0] + width;
  }

  void read_gates_grad() {
    call_.expect_count(13);
    read_weight(true);
    const Tensor projected = call_.next("projected"), weights = call_.next("weights");
    read_order();
    const u32 width = mlp_.features, n = parts() * width;
    split(input(projected, rows(), n), mlp_.projected);
    args_.weights = call_.dense_input<float>(weights, {kFloat32}, rows());
    mlp_.adjustments = call_.next_adjustments();
    args_.weights_grad = call_.dense_output<float>(
        call_.next("weights_grad"), {kFloat32}, {rows(), ceil_div(width, gemm::kWeightGradCols)});
    split(output(call_.next("projected_grad"), rows(), n), mlp_.gradient);
    if (const Argument out = call_.next("out"); out.given()) mlp_.out = output(out, rows(), width);
  }

  void read_product() {
    const bool is_down = form_.stage == Stage::kDown;
    call_.expect_count(is_down ? 5 : 4);
    read_weight(!is_down);
    if (is_down) read_bias(mlp_.features);
    read_order();
    mlp_.out = output(call_.next("out"), rows(), mlp_.features);
  }

  void read_weight_grad() {
    call_.expect_count(5);
    const Tensor sorted = call_.next("sorted");
    const i64 hidden = mlp_.depth, n = expect_width(sorted, sorted.expect_at_most(30, 20).width());
    const Tensor ends = call_.peek("ends");
    args_.order.experts = gemm::expect_experts(ends, ends.width() - 1);
    read_order();
    mlp_.weight[0] = input(sorted, rows(), n);
    args_.size = {u32(hidden), u32(n), rows()};
    const Tensor out = call_.next("out");
    const Dims matrix = form_.stage == Stage::kDownWeightGrad ? Dims(hidden, n) : Dims(n, hidden);
    call_.output(out, {dtype_}, {args_.order.experts, matrix}).expect_separate_elements();
    mlp_.out = first_of_stack(out);
  }

  // Backward sums over a weight's rows, and forward over its columns.
  Tensor read_weight(bool is_backward) {
    const Tensor weight = call_.next("weight");
    args_.order.experts = gemm::expect_experts(weight, weight.expect_min_rank(3).size(0));
    const i64 n = expect_width(weight, weight.size(is_backward ? 2 : 1)), k = mlp_.depth;
    call_.input(weight, {dtype_}, {args_.order.experts, is_backward ? Dims(k, n) : Dims(n, k)});
    mlp_.weight[0] = first_of_stack(weight);
    mlp_.features = args_.size.n = n, args_.size.k = k;
    return weight;
  }

  void read_bias(u32 width) {
    args_.bias_stride = width;  // times the experts, it is at most 2^32
    if (const Argument bias = call_.next("bias"); bias.given())
      mlp_.bias[0] = call_.dense_input<u16>(bias, {dtype_}, {args_.order.experts, width});
  }

  void read_order() { gemm::read_order(call_, form_.gathers(), args_); }

  static u32 expect_width(const Tensor& tensor, i64 width) {
    if (width < 8 || width % 8 || width > 1 << 20)
      tensor.refuse_shape("widths that are multiples of 8, up to 2^20");
    return width;
  }

  Rows first_of_stack(const Tensor& stack) {
    const i64 stride = stack.stride(form_.transposed ? 2 : 1);
    args_.expert_stride = stack.size(0) > 1 ? stack.stride(0) : 0;
    const bool is_dense = stack.stride(form_.transposed ? 1 : 2) == 1;
    if (!is_dense || stride < 0 || args_.expert_stride < 0 || (stride | args_.expert_stride) % 8) {
      fail("ValueError", "%s must have dense %s, with strides that are multiples of 8",
           stack.name(), form_.transposed ? "columns" : "rows");
    }
    return aligned(stack, stride);
  }

  Rows input(const Tensor& tensor, i64 rows, i64 cols) {
    return aligned(call_.input(tensor, {dtype_}, {rows, cols}).expect_contiguous(), cols);
  }
  Rows output(const Tensor& tensor, i64 rows, i64 cols) {
    return aligned(call_.output(tensor, {dtype_}, {rows, cols}).expect_contiguous(), cols);
  }
  static Rows aligned(const Tensor& tensor, i64 stride) {
    if (u64(tensor.data<u16>()) % 16)
      fail("ValueError", "%s must start at a multiple of 16 bytes", tensor.name());
    return {tensor.data<u16>(), stride};
  }

  void split(Rows both, Rows (&halves)[2]) const {
    halves[0] = both, halves[1] = {both.data + mlp_.features, both.stride};
  }

  u32 rows() const { return args_.order.rows; }
  u32 parts() const { return form_.gated ? 2 : 1; }

  const Form& form_;
  Call& call_;
  const DLDataType dtype_;
  Args args_{};
  Projection& mlp_ = args_.mlp;
};

}  // namespace cake::moe_experts
