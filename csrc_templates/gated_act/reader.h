// Checks a call, and collects the kernel's arguments from it. Every form takes
//   (x, up, grad_output, row_weights, counts, expert_ends, scale, expert_alignment,
//    gate_scale, alpha, limit, up_offset, scale_layout, amax_floor, pow2_scales,
//    [pad_to,] workspace, row_output, col_output, row_scales, col_scales, row_weights_grad)
// One that it has no use for is None, or zero-size if it is an output. With no format, the result
// takes row_output's place, the gradient of a separate `up` col_output's, and a recomputed
// activation row_scales'.
#pragma once

#include "common/binding/quantized.h"
#include "gated_act/problem.h"

namespace cake::gated_act {

constexpr int kLeastArguments = 21;

class Reader {
 public:
  Reader(const Form& form, Call& call) : form_(form), call_(call), x_(call.next("x")) {}

  Args read() {
    read_inputs();
    read_row_weights();
    read_experts_and_scale();
    if (!form_.adjusted) call_.peek("gate_scale").expect_none("when adjusted=false");
    args_.adjustments = call_.next_adjustments();
    Quantization quantization(form_.format, call_);
    quantization.matrices = matrices_;
    pad_rows(call_.count() > kLeastArguments ? call_.next("pad_to").value_or<i64>(1) : 1);
    const Argument workspace = call_.next("workspace");
    form_.quantizes() ? read_quantized_outputs(quantization) : read_plain_outputs();
    read_row_weights_grad(workspace);
    return args_;
  }

 private:
  static constexpr i64 kMaxExtent = (1ll << 31) - (1 << 16);  // leaves room for tiles that overhang

  void read_inputs() {
    const Argument up = call_.next("up"), grad = call_.next("grad_output");
    if (!form_.has_up() || form_.interleaved) up.expect_none("in this form");
    if (!form_.backward()) grad.expect_none("in this form");
    apart_ = up.given();
    const bool merged = form_.has_up() && !apart_;
    args_.gate =
        input(x_.expect_min_rank(form_.quantizes() ? 2 : 1), x_.shape(), args_.gate_stride);
    gates_ = merged ? x_.width() / 2 : x_.width();
    width_ = form_.backward() && form_.gated ? 2 * gates_ : gates_;
    if (max(x_.rows(), x_.width()) > kMaxExtent)
      x_.refuse_shape("at most 2^31 - 2^16 rows and columns");
    if (width_ > kMaxExtent)
      x_.refuse_shape("at most 2^30 - 2^15 columns, as the result has twice as many");
    // No block may span the gradients of gate and of up.
    const int multiple = form_.parts() == 2 ? form_.format.block : 1;
    if (gates_ % multiple || (merged && x_.width() % 2)) {
      const std::string k = multiple > 1 ? " with K a multiple of " + std::to_string(multiple) : "";
      x_.refuse_shape((merged ? "2K columns" : "K columns") + k);
    }
    args_.rows = x_.rows();
    args_.cols = gates_ * form_.cols_per_gate();

    if (apart_) {
      args_.up = input(up, x_.shape(), args_.up_stride);
    } else if (merged && !form_.interleaved) {
      args_.up = x_.data<u8>() + gates_ * bytes_of(form_.dtype);
      args_.up_stride = args_.gate_stride;
    }
    if (form_.backward()) args_.grad = input(grad, x_.shape_with_width(gates_), args_.grad_stride);
  }

  void read_row_weights() {
    const Argument weights = call_.next("row_weights");
    if (!form_.weighted) return weights.expect_none("when weighted=false");
    args_.row_weights = call_.dense_input<float>(weights, {kFloat32}, one_a_row(weights));
  }

  void read_experts_and_scale() {
    const Argument counts = call_.next("counts"), ends = call_.next("expert_ends");
    const Argument scale = call_.next("scale"), alignment = call_.next("expert_alignment");
    if (!form_.skip_padding) ends.expect_none("when skip_padding=false");
    if (!form_.skip_padding || ends.given()) counts.expect_none("in this call");
    if (ends.given()) {
      read_sorted_experts(ends, alignment.as<i64>());
    } else if (form_.skip_padding) {
      if (x_.rank() != 3) x_.refuse_shape("3 dimensions with counts");
      matrices_ = x_.size(0), args_.rows = x_.size(1);
      read_bounds(counts, matrices_);
    }

    if (!form_.format.takes_scale()) return scale.expect_none("in this format");
    if (form_.format.scope != Scope::kTensor && !scale.given()) return;
    const Tensor scales = scale;
    if (scales.elements() != 1 && scales.elements() != matrices_) {
      scales.refuse_shape("one element, or with counts one for each expert");
    }
    args_.given_scale = call_.dense_input<float>(scales, {kFloat32}, scales.shape());
    args_.given_stride = scales.elements() > 1;
  }

  void read_sorted_experts(const Tensor& ends, i64 alignment) {
    if (x_.rank() != 2) x_.refuse_shape("2 dimensions with expert_ends");
    if (alignment < 1 || alignment > kMaxExtent) {
      fail("ValueError", "expert_alignment must be from 1 to 2^31 - 2^16, got %lld", alignment);
    }
    read_bounds(ends, ends.width());
    args_.experts.alignment = alignment;
  }

  void read_bounds(const Tensor& bounds, i64 count) {
    if (bounds.width() > kMaxExtent) bounds.refuse_shape("at most 2^31 - 2^16 elements");
    args_.experts = {call_.dense_input<int>(bounds, {kInt32}, count), u32(count)};
  }

  void pad_rows(i64 multiple) {
    if (multiple != 1 && (multiple < 16 || multiple > 128 || !is_power_of_two(multiple))) {
      fail("ValueError", "pad_to must be 1, 16, 32, 64 or 128, got %lld", multiple);
    }
    args_.padded_rows = round_up(args_.rows, multiple);
  }

  void read_plain_outputs() {
    const Argument out = call_.next("out"), up_grad = call_.next("up_grad"),
                   recomputed = call_.next("recomputed");
    call_.next("col_scales");
    const auto result = [&](const Tensor& tensor, i64 width) {
      return call_.dense_output<u8>(tensor, {x_.dtype()}, x_.shape_with_width(width));
    };
    const bool two = apart_ && form_.backward();
    args_.result_stride = two ? gates_ : width_;
    args_.rowwise.codes = result(out, args_.result_stride);
    if (form_.recomputes()) args_.recomputed = result(recomputed, gates_);
    if (two) {
      args_.up_grad = result(up_grad, gates_);
    } else if (form_.parts() == 2) {
      args_.up_grad = args_.rowwise.codes + gates_ * bytes_of(form_.dtype);
    }
  }

  void read_quantized_outputs(const Quantization& quantization) {
    const Argument row_codes = call_.next("row_output"), col_codes = call_.next("col_output");
    const Argument row_scales = call_.next("row_scales"), col_scales = call_.next("col_scales");
    args_.layout = quantization.layout, args_.rule = quantization.rule;
    if (form_.rowwise) {
      args_.rowwise = quantization.rowwise(call_, row_codes, row_scales, x_, args_.rows, width_);
    } else {
      for (const Argument& each : {row_codes, row_scales}) each.expect_empty("when rowwise=False");
    }
    if (form_.colwise) {
      args_.colwise = quantization.colwise(call_, col_codes, col_scales, args_.padded_rows, width_);
    } else {
      for (const Argument& each : {col_codes, col_scales}) each.expect_empty("when colwise=False");
    }
  }

  void read_row_weights_grad(const Argument& workspace) {
    const Argument grad = call_.next("row_weights_grad");
    if (!form_.sums_rows() || !grad.given()) return grad.expect_empty("in this call");
    args_.row_weights_grad = call_.dense_output<float>(grad, {kFloat32}, one_a_row(grad));
    args_.workspace =
        call_.dense_output<float>(workspace, {kFloat32}, {x_.rows(), args_.sums_per_row()});
  }

  const void* input(const Tensor& tensor, const Dims& shape, u32& stride) {
    call_.input(tensor, {dlpack_type(form_.dtype)}, shape).expect_rows();
    if (tensor.row_stride() >> 32) {
      fail("ValueError", "%s must have rows fewer than 2^32 elements apart", tensor.name());
    }
    stride = tensor.row_stride();
    return tensor.data<void>();
  }

  // The shape of a value for each row, with a last dimension of 1 if `tensor` has one.
  Dims one_a_row(const Tensor& tensor) const {
    return tensor.rank() == x_.rank() ? x_.shape_with_width(1) : x_.leading_shape();
  }

  const Form& form_;
  Call& call_;
  const Tensor x_;
  bool apart_;
  i64 gates_, width_, matrices_ = Quantization::kUnstacked;
  Args args_{};
};

}  // namespace cake::gated_act
