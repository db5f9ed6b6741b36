// The quantized formats, as data: value = code * scale. Kernels and bindings ask for a format's
// properties, and only the table below knows its name.
#pragma once

#include "common/base.h"

namespace cake {

// The values that share a scale: a block along a row, a square of such blocks, a row, or a whole
// matrix, whose scale the caller gives.
enum class Scope : u8 { kNone, kBlock, kSquare, kRow, kTensor };

enum class ScaleType : u8 { kNone, kE8M0, kE4M3, kFp32 };

struct alignas(4) Format {
  u8 code_bits;  // 8 for E4M3; 4 for E2M1, two to a byte with the first in the low bits
  Scope scope;
  u8 block;  // its length, or 1 where the scope is not a block or a square
  ScaleType scale;

  CAKE_INLINE constexpr bool quantizes() const { return scope != Scope::kNone; }
  CAKE_INLINE constexpr bool is_fp4() const { return code_bits == 4; }
  CAKE_INLINE constexpr bool has_byte_scales() const {
    return scale == ScaleType::kE8M0 || scale == ScaleType::kE4M3;
  }

  // Whether the caller gives a scale for the whole matrix: the only one, or one above the blocks'.
  CAKE_INLINE constexpr bool takes_scale() const {
    return scope == Scope::kTensor || scale == ScaleType::kE4M3;
  }
};

// Not a member: nvcc lets device code copy a host's constant, but not take its address.
template <class Count>
CAKE_INLINE constexpr Count bytes_of_codes(Format format, Count count) {
  return count >> format.is_fp4();
}

CAKE_INLINE constexpr Format format_named(const char* name) {
  return look_up<Format>("format", name,
                         {{"none", {0, Scope::kNone, 1, ScaleType::kNone}},
                          {"mxfp8", {8, Scope::kBlock, 32, ScaleType::kE8M0}},
                          {"mxfp4", {4, Scope::kBlock, 32, ScaleType::kE8M0}},
                          {"nvfp4", {4, Scope::kBlock, 16, ScaleType::kE4M3}},
                          {"fp8_block", {8, Scope::kBlock, 128, ScaleType::kFp32}},
                          {"fp8_block_2d", {8, Scope::kSquare, 128, ScaleType::kFp32}},
                          {"fp8_row", {8, Scope::kRow, 1, ScaleType::kFp32}},
                          {"fp8_tensor", {8, Scope::kTensor, 1, ScaleType::kFp32}}});
}

// One side of a quantized matrix. The colwise side is the rowwise side of the transpose.
struct Side {
  u8 *codes, *scales;
};

}  // namespace cake
