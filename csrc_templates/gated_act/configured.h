// The form and options of this program, as its CUDA and CPU kernels see them.
#pragma once

#include "common/activations.h"
#include "config.h"
#include "gated_act/problem.h"

namespace cake::gated_act {

constexpr Stage kStage = stage_named(config::stage);
constexpr Format kFormat = format_named(config::format);
constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr bool kInterleaved = config::interleaved && config::gated;
constexpr Form kForm{kStage,           kFormat,      config::rowwise,  config::colwise,
                     kDtype,           kInterleaved, config::weighted, config::skip_padding,
                     config::adjusted, config::gated};
constexpr int kParts = kForm.parts(), kColsPerGate = kForm.cols_per_gate();
constexpr int kOutputs = kParts + kForm.recomputes();
constexpr int kBlock = kFormat.block;

// A padding row's gradients are zero. Its other values are left as they were.
constexpr bool kLeavesPadding = config::skip_padding && !kForm.backward();

using Element = Bits<kDtype>;
using Scales = ScalesOf<kFormat>;

// The results for one gate and its up, before they are rounded.
template <class Math>
class Formula {
 public:
  using Real = typename Math::Real;
  struct Results {
    Real part[2];      // the activation, or the gradients of gate and of up
    Real recomputed;   // in backward, the activation
    Real weight_grad;  // this column's term of it
  };

  CAKE_KERNEL_INLINE explicit Formula(const Args& args) : activation_(args.adjustments) {}

  CAKE_KERNEL_INLINE Curve<Real> curve(Real gate) const { return activation_.curve(gate); }

  CAKE_KERNEL_INLINE Results operator()(Curve<Real> f, Real gate, Real up, Real grad,
                                        float weight) const {
    if constexpr (!config::gated) up = 1.0f;
    const Real result = activation_.forward(f, up);
    if constexpr (kStage == Stage::kForward) {
      return {{config::weighted ? step(result) * weight : result}};
    } else {
      const auto grads =
          activation_.backward(f, gate, up, config::weighted ? step(grad * weight) : grad);
      return {{grads.gate, grads.up}, result, step(result) * grad};
    }
  }

 private:
  using Activation = GatedActivation<Math, activation_named(config::activation), config::adjusted,
                                     config::match_eager && kDtype != Dtype::kFp32>;

  static CAKE_KERNEL_INLINE Real step(Real x) { return Activation::step(x); }

  const Activation activation_;
};

CAKE_KERNEL_INLINE const Element* element_at(const void* rows, u32 stride, u32 row, u32 col) {
  return static_cast<const Element*>(rows) + (u64(row) * stride + col);
}

CAKE_KERNEL_INLINE Scales row_scales(const Args& args, Layout layout, u32 matrix) {
  return {args.rowwise.scales, ScaleCount::of(kFormat, args.rows, args.width(kForm)), layout,
          matrix};
}
CAKE_KERNEL_INLINE Scales col_scales(const Args& args, Layout layout, u32 matrix) {
  return {args.colwise.scales, ScaleCount::of(kFormat, args.width(kForm), args.padded_rows), layout,
          matrix};
}

// Where a matrix's codes start.
CAKE_KERNEL_INLINE u8* row_codes(const Args& args, u32 matrix) {
  return args.rowwise.codes + bytes_of_codes(kFormat, u64(matrix * args.rows) * args.width(kForm));
}
CAKE_KERNEL_INLINE u8* col_codes(const Args& args, u32 matrix) {
  return args.colwise.codes +
         bytes_of_codes(kFormat, u64(matrix) * args.padded_rows * args.width(kForm));
}

CAKE_KERNEL_INLINE float given_scale(const Args& args, u32 matrix) {
  return kFormat.takes_scale() && args.given_scale ? args.given_scale[matrix * args.given_stride]
                                                   : 1;
}

// With no format: where a part of the result goes. The recomputed activation is part kParts.
CAKE_KERNEL_INLINE u8* result_at(const Args& args, int part, u32 row, u32 col) {
  if (part == kParts) return args.recomputed + (u64(row) * args.cols + col) * sizeof(Element);
  u8* const rows = part ? args.up_grad : args.rowwise.codes;
  return rows + (u64(row) * args.result_stride + col) * sizeof(Element);
}

}  // namespace cake::gated_act
