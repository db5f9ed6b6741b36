// The quantized formats, as data: value = code * scale. Kernels and bindings ask for a format's
// properties, and only the table below knows its name.
#pragma once

#include "common/base.h"

namespace cake {

// The values that share a scale: a block along a row, a square of such blocks, a row, or a whole
// matrix, whose scale the caller gives.
enum class Scope : u8 { kNone, kBlock, kSquare, kRow, kTensor };

enum class ScaleType : u8 { kNone, kE8M0, kFp32 };

// How scales lie in memory. The layouts of one format are neighbours here.
enum class Layout : u32 { kSwizzled, kLinear, kColumnMajor, kColumnMajorAligned, kPacked };

struct Format {
  int code_bits;
  Scope scope;
  int block;  // its length, or 1 where the scope is not a block or a square
  ScaleType scale;
  Layout usual_layout, last_layout;

  CAKE_INLINE constexpr bool quantizes() const { return scope != Scope::kNone; }
  CAKE_INLINE constexpr int codes_per_byte() const { return 8 / code_bits; }
};

CAKE_INLINE constexpr Format format_named(const char* name) {
  using L = Layout;
  return look_up<Format>(
      "format", name,
      {{"none", {0, Scope::kNone, 1}},
       {"mxfp8", {8, Scope::kBlock, 32, ScaleType::kE8M0, L::kSwizzled, L::kLinear}},
       {"fp8_block", {8, Scope::kBlock, 128, ScaleType::kFp32, L::kColumnMajor, L::kPacked}},
       {"fp8_block_2d",
        {8, Scope::kSquare, 128, ScaleType::kFp32, L::kLinear, L::kColumnMajorAligned}},
       {"fp8_row", {8, Scope::kRow, 1, ScaleType::kFp32, L::kLinear, L::kLinear}},
       {"fp8_tensor", {8, Scope::kTensor, 1, ScaleType::kFp32, L::kLinear, L::kLinear}}});
}

// One side of a quantized matrix. The colwise side is the rowwise side of the transpose.
struct Side {
  u8 *codes, *scales;
};

}  // namespace cake
