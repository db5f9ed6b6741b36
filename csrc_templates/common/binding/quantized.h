// What a quantizer's binding checks of its scales, and of the settings that shape them.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/string.h>

#include "common/formats/fp8.h"
#include "common/formats/scale_layouts.h"
#include "common/tensor.h"

namespace cake {

class ScaleChecks {
 public:
  static constexpr i64 kUnstacked = -1;  // for `matrices`, where there is no expert dimension

  // A setting that is None has its default.
  ScaleChecks(Format format, tvm::ffi::AnyView layout, tvm::ffi::AnyView amax_floor,
              tvm::ffi::AnyView pow2_scales, i64 matrices)
      : format_(format), layout_(read_layout(format, layout)), matrices_(matrices) {
    const double floor = amax_floor == nullptr ? 1e-10 : amax_floor.cast<double>();
    const bool pow2 = pow2_scales != nullptr && pow2_scales.cast<bool>();
    if (!(floor >= ScaleRule::kLeastFloor && floor <= ScaleRule::kGreatestFloor)) {
      fail("ValueError", "amax_floor must be from 1e-30 to 1e30, got %g", floor);
    }
    if (layout_ == Layout::kPacked && !pow2) fail("ValueError", "packed scales need pow2_scales");
    rule_ = {float(floor), pow2 ? 0x7FFFFFu : 0};
  }

  Layout layout() const { return layout_; }
  ScaleRule rule() const { return rule_; }

  // Puts the experts' size or stride in front, if they have a dimension.
  Dims stacked(i64 of_experts, const Dims& dims) const {
    return matrices_ == kUnstacked ? dims : Dims(of_experts, dims);
  }

  const Tensor& checked(const Tensor& tensor, ScaleCount count, bool colwise) const {
    if (format_.scale == ScaleType::kE8M0) {
      const ByteScales scales(nullptr, count, layout_);
      const i64 rows = scales.stored_rows(), cols = scales.stored_cols();
      const Dims shape = colwise && scales.swizzled ? Dims(rows * cols) : Dims(rows, cols);
      return tensor.expect_dtype({kE8M0, kUInt8})
          .expect_shape(stacked(matrices_, shape))
          .expect_contiguous();
    }
    const WordScales scales(nullptr, count, layout_);
    return tensor.expect_dtype({scales.packed() ? kInt32 : kFloat32})
        .expect_shape(stacked(matrices_, {scales.rows, scales.stored_cols()}))
        .expect_strides(stacked(scales.words(), {scales.row_stride(), scales.col_stride()}));
  }

 private:
  static Layout read_layout(Format format, tvm::ffi::AnyView value) {
    // A format's layouts are neighbours in the enum.
    const char* const names[] = {"swizzled", "linear", "column_major", "column_major_aligned",
                                 "packed"};
    const bool mx = format.scale == ScaleType::kE8M0, block = format.scope == Scope::kBlock;
    if (value == nullptr)
      return mx ? Layout::kSwizzled : block ? Layout::kColumnMajor : Layout::kLinear;
    const Layout last = block                            ? Layout::kPacked
                        : format.scope == Scope::kSquare ? Layout::kColumnMajorAligned
                                                         : Layout::kLinear;
    const auto name = value.cast<tvm::ffi::String>();
    for (u32 i = mx ? 0 : 1; i <= u32(last); ++i) {
      if (name == names[i]) return Layout(i);
    }
    fail("ValueError", "this format has no scale_layout named %s", name.c_str());
  }

  Format format_;
  Layout layout_;
  i64 matrices_;
  ScaleRule rule_;
};

}  // namespace cake
