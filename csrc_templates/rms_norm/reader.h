// Checks a call, and collects the kernel's arguments from it. By kind, forward and backward take
//   rms:     (x, residual, weight, scale, eps, weight_offset, scale_layout, amax_floor,
//             pow2_scales, out, scales, sum)
//            (x, sum_grad, weight, grad_output, eps, weight_offset, workspace, x_grad, weight_grad)
//   layer:   (x, residual, weight, bias, eps, weight_offset, out, sum)
//            (x, sum_grad, weight, grad_output, eps, weight_offset, workspace, x_grad, weight_grad,
//             bias_grad)
//   grouped and gated:
//            (x, gate, weight, eps, weight_offset, group_size, out)
//            (x, gate, weight, grad_output, eps, weight_offset, group_size, workspace, x_grad,
//             weight_grad, gate_grad)
// One that a form has no use for is None, or zero-size if it is an output. In forward, `out` may be
// x and `sum` may be the residual.
#pragma once

#include "common/binding/quantized.h"
#include "rms_norm/problem.h"

namespace cake::rms_norm {

class Reader {
 public:
  Reader(const Form& form, Call& call) : form_(form), call_(call), x_(call.next("x")) {}

  static int arguments(const Form& form) {
    if (form.is_grouped()) return form.backward ? 11 : 7;
    if (form.centers()) return form.backward ? 10 : 8;
    return form.backward ? 9 : 12;
  }

  Args read() {
    x_.expect_min_rank(1).expect_at_most(30, kLog2MaxCols);
    args_.rows = x_.rows(), args_.cols = x_.width(), args_.groups = 1;
    args_.x = call_.strided_input(x_, dlpack_type(form_.dtype), x_.shape());
    const Argument other = call_.next(form_.is_grouped() ? "gate"
                                      : form_.backward   ? "sum_grad"
                                                         : "residual");
    if (is_taken(other, form_.adds || form_.is_gated())) args_.other = like_x(other);
    args_.weight = vector(call_.next("weight"), form_.weight.exists);
    form_.backward ? read_backward() : read_forward(other);
    return args_;
  }

 private:
  static bool is_taken(const Argument& argument, bool taken) {
    if (!taken) argument.expect_none("for this program", "TypeError");
    return taken;
  }

  StridedRows like_x(const Tensor& input) {
    return call_.strided_input(input, x_.dtype(), x_.shape());
  }

  StridedRows gradient_like_x(const Tensor& output) {
    return {call_.dense_output<void>(output, {x_.dtype()}, x_.shape()), x_.width()};
  }

  const void* vector(const Argument& argument, bool taken) {
    if (!is_taken(argument, taken)) return nullptr;
    return call_.dense_input<void>(argument, {dlpack_type(form_.weight.dtype)}, x_.width());
  }

  void read_numbers() {
    args_.eps = call_.next("eps").as<float>();
    args_.weight_offset = call_.next("weight_offset").as<float>();
    if (!form_.is_grouped()) return;
    const i64 size = call_.next("group_size").as<i64>();
    if (size < 1 || x_.width() % size) {
      fail("ValueError", "group_size must divide the width, %lld, got %lld", x_.width(), size);
    }
    if (x_.width() > 0) args_.cols = size, args_.groups = x_.width() / size;
    args_.per_group = FastDivisor::of(args_.groups);
  }

  void read_forward(const Argument& residual) {
    if (form_.kind == Kind::kRms) return read_quantizing_forward(residual);
    if (form_.centers()) args_.bias = vector(call_.next("bias"), form_.has_bias());
    read_numbers();
    args_.out = call_.strided_output(call_.next("out"), x_);
    if (form_.adds) args_.other_out = call_.strided_output(call_.next("sum"), residual);
  }

  void read_quantizing_forward(const Argument& residual) {
    const Format format = form_.format;
    const Argument scale = call_.next("scale");
    if (format.scope == Scope::kTensor || (format.takes_scale() && scale.given())) {
      if (Tensor(scale).elements() != 1) Tensor(scale).refuse_shape("one element");
      args_.given_scale = call_.dense_input<float>(scale, {kFloat32}, Tensor(scale).shape());
    }
    read_numbers();
    const Quantization quantization(format, call_);
    const Argument out = call_.next(format.quantizes() ? "row_output" : "out");
    const Argument scales = call_.next("row_scales");
    if (form_.adds) args_.other_out = call_.strided_output(call_.next("sum"), residual);
    if (format.quantizes()) {
      const Side side = quantization.rowwise(call_, out, scales, x_, args_.rows, args_.cols);
      args_.out = {side.codes, bytes_of_codes(format, args_.cols)}, args_.scales = side.scales;
      args_.layout = quantization.layout, args_.rule = quantization.rule;
    } else {
      args_.out = call_.strided_output(out, x_);
    }
  }

  void read_backward() {
    args_.grad = like_x(call_.next("grad_output"));
    read_numbers();
    const Argument workspace = call_.next("workspace");
    args_.out = gradient_like_x(call_.next("x_grad"));
    const Argument weight_grad = call_.next("weight_grad");
    if (form_.is_gated()) args_.other_out = gradient_like_x(call_.next("gate_grad"));
    if (form_.vectors() == 0 || !workspace.given()) return;

    const i64 partials = max<i64>(Tensor(workspace).expect_min_rank(2).rows(), 1);
    args_.partials = min<i64>(partials, 1 << 20);
    args_.workspace =
        call_.dense_output<float>(workspace, {kFloat32}, {partials, form_.vectors() * x_.width()});
    const auto vector_grad = [&](const Tensor& output) {
      return call_.dense_output<void>(output, {dlpack_type(form_.weight.dtype)}, x_.width());
    };
    void** next = args_.vector_grads;
    if (form_.weight.exists) *next++ = vector_grad(weight_grad);
    if (form_.has_bias()) *next = vector_grad(call_.next("bias_grad"));
  }

  const Form& form_;
  Call& call_;
  const Tensor x_;
  Args args_{};
};

}  // namespace cake::rms_norm
