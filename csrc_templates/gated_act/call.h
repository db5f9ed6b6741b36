// Checks one call's arguments, in order, and collects the kernel's from them.
#pragma once

#include <tvm/ffi/function.h>

#include <cmath>

#include "common/binding/quantized.h"
#include "common/tensor.h"
#include "gated_act/problem.h"

namespace cake::gated_act {

// Every form takes all of these. One that it has no use for is None, or a zero-size tensor. With no
// format, the result takes row_output's place, the gradient of a separate `up` col_output's, and a
// recomputed activation row_scales'.
enum Argument {
  kX,
  kUp,
  kGradOutput,
  kRowWeights,
  kCounts,
  kExpertEnds,
  kScale,  //
  kExpertAlignment,
  kGateScale,
  kAlpha,
  kLimit,
  kUpOffset,  //
  kScaleLayout,
  kAmaxFloor,
  kPow2Scales,  //
  kWorkspace,
  kRowOutput,
  kColOutput,
  kRowScales,
  kColScales,
  kRowWeightsGrad,
  kArguments
};

class Call {
 public:
  Call(Form form, bool adjusted, DLDevice device, tvm::ffi::PackedArgs values)
      : form_(form), device_(device), values_(counted(values)), x_("x", values[kX]) {
    read_inputs();
    read_experts();
    read_row_weights();
    if (adjusted) read_adjustments();
    if (!adjusted) unused("gate_scale", kGateScale, "when adjusted=false");
    form.quantizes() ? read_quantized_outputs() : read_plain_outputs();
    read_row_weights_grad();
  }

  const Args& args() const { return args_; }

 private:
  static constexpr i64 kMaxExtent = (1ll << 31) - (1 << 16);  // leaves room for tiles that overhang

  static tvm::ffi::PackedArgs counted(tvm::ffi::PackedArgs values) {
    if (values.size() != kArguments) {
      fail("TypeError", "expected %d arguments, got %d arguments", kArguments, values.size());
    }
    return values;
  }

  void read_inputs() {
    const bool has_gates = form_.stage != Stage::kQuantize;
    if (!has_gates || form_.interleaved) unused("up", kUp, "in this form");
    apart_ = has_gates && !form_.interleaved && given(kUp);
    const bool merged = has_gates && !apart_;
    x_.expect_min_rank(form_.quantizes() ? 2 : 1);
    args_.gate = input(x_, args_.gate_stride);
    gates_ = merged ? x_.width() / 2 : x_.width();
    width_ = form_.backward() ? 2 * gates_ : gates_;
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
      args_.up = input(Tensor("up", values_[kUp]).expect_shape(x_.shape()), args_.up_stride);
    } else if (merged && !form_.interleaved) {
      args_.up = x_.data<u8>() + gates_ * bytes_of(form_.dtype);
      args_.up_stride = args_.gate_stride;
    }
    if (!form_.backward()) return unused("grad_output", kGradOutput, "in this form");
    const Tensor grad("grad_output", values_[kGradOutput]);
    args_.grad = input(grad.expect_shape(x_.shape_with_width(gates_)), args_.grad_stride);
  }

  void read_experts() {
    const bool sorted = form_.skip_padding && given(kExpertEnds);
    if (!sorted) unused("expert_ends", kExpertEnds, "when skip_padding=false");
    if (sorted || !form_.skip_padding) unused("counts", kCounts, "in this call");
    if (!form_.skip_padding) return;

    const Tensor bounds(sorted ? "expert_ends" : "counts", values_[sorted ? kExpertEnds : kCounts]);
    if (x_.rank() != (sorted ? 2 : 3)) {
      x_.refuse_shape(sorted ? "2 dimensions with expert_ends" : "3 dimensions with counts");
    }
    if (bounds.width() > kMaxExtent) bounds.refuse_shape("at most 2^31 - 2^16 elements");
    bounds.expect_shape(sorted ? bounds.width() : x_.size(0));
    const i64 alignment = sorted ? values_[kExpertAlignment].cast<i64>() : 0;
    if (sorted && (alignment < 1 || alignment > kMaxExtent)) {
      fail("ValueError", "expert_alignment must be from 1 to 2^31 - 2^16, got %lld", alignment);
    }
    args_.experts = {vector<int>(bounds, kInt32), u32(bounds.width()), u32(alignment)};
    if (!sorted) args_.rows = x_.size(1), matrices_ = x_.size(0);
  }

  void read_row_weights() {
    if (!form_.weighted) return unused("row_weights", kRowWeights, "when weighted=false");
    args_.row_weights = vector<float>(per_row("row_weights", kRowWeights), kFloat32);
  }

  void read_adjustments() {
    const auto setting = [&](Argument which) { return float(values_[which].cast<double>()); };
    args_.adjustments = {setting(kGateScale), setting(kAlpha),
                         given(kLimit) ? setting(kLimit) : INFINITY, setting(kUpOffset)};
  }

  void read_plain_outputs() {
    const bool two = apart_ && form_.backward();
    const auto result = [&](const char* name, Argument which, i64 width) {
      const Tensor tensor(name, values_[which]);
      tensor.expect_dtype({dlpack_type(form_.dtype)}).expect_shape(x_.shape_with_width(width));
      return output(tensor.expect_contiguous());
    };
    args_.result_stride = two ? gates_ : width_;
    args_.rowwise.codes = result("out", kRowOutput, args_.result_stride);
    if (form_.recomputes()) args_.recomputed = result("recomputed", kRowScales, gates_);
    if (two) {
      args_.up_grad = result("up_grad", kColOutput, gates_);
    } else if (form_.parts() == 2) {
      args_.up_grad = args_.rowwise.codes + gates_ * bytes_of(form_.dtype);
    }
  }

  void read_quantized_outputs() {
    if (form_.format.scope == Scope::kTensor) {
      const Tensor scale("scale", values_[kScale]);
      if (scale.elements() != 1 && scale.elements() != matrices_) {
        scale.refuse_shape("one element, or with counts one for each expert");
      }
      args_.given_scale = vector<float>(scale, kFloat32);
      args_.given_stride = scale.elements() > 1;
    } else {
      unused("scale", kScale, "in this format");
    }
    const ScaleChecks scales(form_.format, values_[kScaleLayout], values_[kAmaxFloor],
                             values_[kPow2Scales], matrices_);
    args_.layout = scales.layout(), args_.rule = scales.rule();

    if (form_.rowwise) {
      const Tensor codes("row_output", values_[kRowOutput]);
      codes.expect_dtype({kE4M3}).expect_shape(x_.shape_with_width(width_)).expect_contiguous();
      args_.rowwise = {output(codes), output(scales.checked({"row_scales", values_[kRowScales]},
                                                            args_.row_scale_count(form_), false))};
    } else {
      unused("row_output", kRowOutput, "when rowwise=False");
      unused("row_scales", kRowScales, "when rowwise=False");
    }
    if (form_.colwise) {
      const Tensor codes("col_output", values_[kColOutput]);
      const i64 rows = args_.rows;
      codes.expect_dtype({kE4M3}).expect_shape(scales.stacked(matrices_, {rows, width_}));
      codes.expect_strides(scales.stacked(rows * width_, {1, rows}));
      args_.colwise = {output(codes), output(scales.checked({"col_scales", values_[kColScales]},
                                                            args_.col_scale_count(form_), true))};
    } else {
      unused("col_output", kColOutput, "when colwise=False");
      unused("col_scales", kColScales, "when colwise=False");
    }
  }

  void read_row_weights_grad() {
    if (!form_.sums_rows()) return unused("row_weights_grad", kRowWeightsGrad, "in this call");
    if (!given(kRowWeightsGrad)) return;
    const auto floats = [&](const Tensor& tensor) {
      return reinterpret_cast<float*>(output(tensor.expect_dtype({kFloat32}).expect_contiguous()));
    };
    args_.row_weights_grad = floats(per_row("row_weights_grad", kRowWeightsGrad));
    args_.workspace = floats(
        Tensor("workspace", values_[kWorkspace]).expect_shape({x_.rows(), args_.sums_per_row()}));
  }

  const void* input(const Tensor& tensor, u32& stride) {
    tensor.expect_device(device_).expect_dtype({dlpack_type(form_.dtype)}).expect_rows();
    if (tensor.row_stride() >> 32) {
      fail("ValueError", "%s must have rows fewer than 2^32 elements apart", tensor.name());
    }
    memory_.add_input(tensor);
    stride = tensor.row_stride();
    return tensor.data<void>();
  }

  template <class T>
  const T* vector(const Tensor& tensor, DLDataType dtype) {
    memory_.add_input(tensor.expect_device(device_).expect_dtype({dtype}).expect_contiguous());
    return tensor.data<T>();
  }

  Tensor per_row(const char* name, Argument which) const {
    const Tensor tensor(name, values_[which]);
    return tensor.expect_shape(tensor.rank() == x_.rank() ? x_.shape_with_width(1)
                                                          : x_.leading_shape());
  }

  u8* output(const Tensor& tensor) {
    memory_.add_output(tensor.expect_device(device_));
    return tensor.data<u8>();
  }

  bool given(Argument which) const { return values_[which] != nullptr; }

  void unused(const char* name, Argument which, const char* reason) const {
    if (!given(which)) return;
    if (which < kWorkspace) fail("ValueError", "%s must be None %s", name, reason);
    Tensor(name, values_[which]).expect_empty(reason);
  }

  const Form form_;
  const DLDevice device_;
  const tvm::ffi::PackedArgs values_;
  const Tensor x_;
  bool apart_;
  i64 gates_, width_;
  i64 matrices_ = ScaleChecks::kUnstacked;
  OverlapCheck memory_;
  Args args_{};
};

}  // namespace cake::gated_act
