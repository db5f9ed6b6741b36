// MXFP8: E4M3 codes in blocks of 32 that share one power-of-two (E8M0) scale.
#pragma once

#include "common/base.h"

namespace cake::mxfp8 {

constexpr int kBlock = 32;
constexpr u32 kNanCode = 0x7F;

// One side of a quantized matrix. The colwise side is the rowwise side of the transpose.
struct Side {
  u8* codes;
  u8* scales;
};

// A block's scale is 2^e for the smallest e >= -127 with amax <= 448 * 2^e. Kernels work with its
// inverse, in BF16 bits. That is NaN for a block that is not finite, which makes every code NaN.
constexpr u32 kLeastAmax = 0x0400;  // 2^-119: any smaller amax has the same scale

// For two finite BF16 values of at least kLeastAmax. Counting down from 448 (0x43E0), which must
// give 1.0 (0x3F80), borrows from the exponent exactly where the scale doubles.
CAKE_INLINE u32 inverse_scales(u32 amaxes) {
  return ((0x43E0u + 0x3F80u) * 0x10001 - amaxes) & 0x7F807F80;
}

// 127 + e, or 255 for NaN.
CAKE_INLINE u8 scale_byte(u32 inverse) { return 254 - (inverse >> 7); }

// Rounds NaN or |x| <= 448 to E4M3, for processors that have no instruction for it.
CAKE_KERNEL_INLINE u32 encode(float x) {
  const u32 sign = bits_of(x) >> 24 & 0x80;
  const int magnitude = bits_of(x) & 0x7FFFFFFF;
  // Adding 2^14 leaves the last mantissa bit worth 2^-9, which is the subnormals' step.
  const int subnormal = bits_of(float_from(magnitude) + 0x1p14f) & 0xFF;
  const int normal = ((magnitude + 0x7FFFFu + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const int code = greater(lesser(subnormal, 8), normal);
  return magnitude > 0x7F800000 ? kNanCode : code | sign;
}

// The scales of a `rows` x `cols` matrix as tensor cores read them: 512-byte tiles of 128 rows by
// 4 blocks, in which rows 32 apart are neighbours.
struct SwizzledScales {
  static constexpr u32 kTileRows = 128, kTileBlocks = 4, kTileBytes = kTileRows * kTileBlocks;

  u8* data;
  u32 rows, blocks;

  CAKE_INLINE SwizzledScales(u8* data, u32 rows, u32 cols)
      : data(data), rows(rows), blocks(ceil_div(cols, kBlock)) {}

  CAKE_INLINE u32 padded_rows() const { return round_up(rows, kTileRows); }
  CAKE_INLINE u32 padded_blocks() const { return round_up(blocks, kTileBlocks); }

  CAKE_INLINE u8* at(u32 row, u32 block) const {
    const u64 tile = u64(row / kTileRows) * ceil_div(blocks, kTileBlocks) + block / kTileBlocks;
    return data + tile * kTileBytes + (row % 32 * 16 + row % 128 / 32 * 4 + block % 4);
  }

  // Does the share of `worker` in zeroing the padding, which cuBLAS reads. `zero_word` clears the
  // four bytes at an address.
  template <class ZeroWord>
  CAKE_KERNEL_INLINE void zero_padding(u64 worker, u64 workers, ZeroWord zero_word) const {
    if (const u32 live = rows % kTileRows) {
      u8* const last_tiles = at(rows / kTileRows * kTileRows, 0);
      const u64 words = u64(ceil_div(blocks, kTileBlocks)) * kTileRows;
#pragma unroll 1
      for (u64 word = worker; word < words; word += workers) {
        if (u32(word) % 4 * 32 + u32(word) % 128 / 4 >= live) zero_word(last_tiles + 4 * word);
      }
    }
    if (const u32 live = blocks % kTileBlocks) {
#pragma unroll 1
      for (u64 row = worker; row < rows; row += workers) {
        u8* const last_word = at(row, blocks / kTileBlocks * kTileBlocks);
        last_word[live] = last_word[greater(live, 2u)] = last_word[3] = 0;
      }
    }
  }
};

}  // namespace cake::mxfp8
