// What a quantizer's binding reads and checks: the settings of its scales, and each side's tensors.
#pragma once

#include "common/binding/call.h"
#include "common/formats/scale_layouts.h"
#include "common/formats/scales.h"

namespace cake {

struct Quantization {
  static constexpr i64 kUnstacked = -1;

  Format format;
  Layout layout;
  ScaleRule rule;
  i64 matrices = kUnstacked;  // the size of the experts' dimension, if there is one

  // Takes (scale_layout, amax_floor, pow2_scales), each of which may be None.
  Quantization(Format format, Call& call)
      : format(format), layout(layout_of(call.next("scale_layout"))) {
    const double floor = call.next("amax_floor").value_or(ScaleRule::kUsualFloor);
    const bool pow2 = call.next("pow2_scales").value_or(false);
    if (!(floor >= ScaleRule::kLeastFloor && floor <= ScaleRule::kGreatestFloor)) {
      fail("ValueError", "amax_floor must be from 1e-30 to 1e30, got %g", floor);
    }
    if (layout == Layout::kPacked && !pow2) fail("ValueError", "packed scales need pow2_scales");
    rule = {float(floor), pow2 ? 0x7FFFFFu : 0};
  }

  // Each side of a matrix of `rows` by `cols` values. `like` has its leading dimensions.
  Side rowwise(Call& call, const Argument& codes, const Argument& scales, const Tensor& like,
               i64 rows, i64 cols) const {
    expect_whole_fp4_blocks(cols, "K");
    return {call.dense_output<u8>(codes, code_types(),
                                  like.shape_with_width(bytes_of_codes(format, cols))),
            read_scales(call, scales, ScaleCount::of(format, rows, cols), false)};
  }
  Side colwise(Call& call, const Argument& codes, const Argument& scales, i64 rows,
               i64 cols) const {
    expect_whole_fp4_blocks(cols, "K");
    expect_whole_fp4_blocks(rows, "the colwise side's M");
    const i64 height = bytes_of_codes(format, rows);
    const Tensor tensor = call.output(codes, code_types(), stacked(matrices, {height, cols}));
    tensor.expect_strides(stacked(height * cols, {1, height}));
    return {tensor.data<u8>(), read_scales(call, scales, ScaleCount::of(format, cols, rows), true)};
  }

 private:
  Call::Dtypes code_types() const {
    static const Call::Dtypes fp4{kE2M1x2, kUInt8}, fp8{kE4M3};
    return format.is_fp4() ? fp4 : fp8;
  }

  void expect_whole_fp4_blocks(i64 length, const char* name) const {
    if (format.is_fp4() && length % format.block) {
      fail("ValueError", "%s must be a multiple of %d, got %lld", name, format.block, length);
    }
  }

  Layout layout_of(const Argument& argument) const {
    const bool bytes = format.has_byte_scales(), blocks = format.scope == Scope::kBlock;
    if (!argument.given())
      return bytes ? Layout::kSwizzled : blocks ? Layout::kColumnMajor : Layout::kLinear;
    const auto name = argument.as<tvm::ffi::String>();
    const bool by_column = !bytes && format.block > 1;
    if (name == "linear") return Layout::kLinear;
    if (name == "swizzled" && bytes) return Layout::kSwizzled;
    if (name == "column_major" && by_column) return Layout::kColumnMajor;
    if (name == "column_major_aligned" && by_column) return Layout::kColumnMajorAligned;
    if (name == "packed" && by_column && blocks) return Layout::kPacked;
    fail("ValueError", "this format has no scale_layout named %s", name.c_str());
  }

  u8* read_scales(Call& call, const Tensor& tensor, ScaleCount count, bool colwise) const {
    if (format.has_byte_scales()) {
      const ByteScales scales(nullptr, count, layout);
      const i64 rows = scales.stored_rows(), cols = scales.stored_cols();
      const Dims shape = colwise && scales.swizzled ? Dims(rows * cols) : Dims(rows, cols);
      if (format.scale == ScaleType::kE4M3)
        return call.dense_output<u8>(tensor, {kE4M3}, stacked(matrices, shape));
      return call.dense_output<u8>(tensor, {kE8M0, kUInt8}, stacked(matrices, shape));
    }
    const WordScales scales(nullptr, count, layout);
    call.output(tensor, {scales.packed() ? kInt32 : kFloat32},
                stacked(matrices, {scales.rows, scales.stored_cols()}));
    return tensor
        .expect_strides(stacked(scales.words(), {scales.row_stride(), scales.col_stride()}))
        .data<u8>();
  }

  // Puts the experts' size or stride in front, if they have a dimension.
  Dims stacked(i64 first, const Dims& dims) const {
    return matrices == kUnstacked ? dims : Dims(first, dims);
  }
};

}  // namespace cake
