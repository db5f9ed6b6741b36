// The quantized formats, as data: value = code * scale. Kernels and bindings ask for a format's
// properties, and only the table below knows its name.
#pragma once

#include "common/base.h"

namespace cake {

// The values that share a scale: a block along a row, a square of such blocks, a row, or a whole
// matrix, whose scale the caller gives.
enum class Scope : u8 { kNone, kBlock, kSquare, kRow, kTensor };

enum class ScaleType : u8 { kNone, kE8M0, kFp32 };

struct alignas(4) Format {
  u8 code_bits;  // narrower codes are packed into bytes, the first in the low bits
  Scope scope;
  u8 block;  // its length, or 1 where the scope is not a block or a square
  ScaleType scale;

  CAKE_INLINE constexpr bool quantizes() const { return scope != Scope::kNone; }
  CAKE_INLINE constexpr i64 bytes_of_codes(i64 count) const { return count * code_bits / 8; }
};

CAKE_INLINE constexpr Format format_named(const char* name) {
  return look_up<Format>("format", name,
                         {{"none", {0, Scope::kNone, 1, ScaleType::kNone}},
                          {"mxfp8", {8, Scope::kBlock, 32, ScaleType::kE8M0}},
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
