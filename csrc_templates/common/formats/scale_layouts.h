// Where the scales of a matrix lie. Each expert's follow the last one's.
#pragma once

#include "common/formats/format.h"

namespace cake {

enum class Layout : u32 { kSwizzled, kLinear, kColumnMajor, kColumnMajorAligned, kPacked };

// How many scales a matrix has, down and across.
struct ScaleCount {
  u32 rows, blocks;

  static CAKE_INLINE constexpr ScaleCount of(Format format, u32 rows, u32 cols) {
    const u32 block = format.block;
    if (block == 1) return {format.scope == Scope::kRow ? rows : 1, 1};
    return {format.scope == Scope::kSquare ? ceil_div(rows, block) : rows, ceil_div(cols, block)};
  }
};

// Scales of one byte. Swizzled ones are as tensor cores read them: 512-byte tiles of 128 rows by
// 4 blocks, in which rows 32 apart are neighbours.
struct ByteScales : ScaleCount {
  static constexpr u32 kTileRows = 128, kTileBlocks = 4, kTileBytes = kTileRows * kTileBlocks;

  u8* data;
  bool swizzled;

  CAKE_INLINE ByteScales(u8* first, ScaleCount count, Layout layout, u32 expert = 0)
      : ScaleCount(count), swizzled(layout == Layout::kSwizzled) {
    data = first + u64(expert) * stored_rows() * stored_cols();
  }

  CAKE_INLINE u32 stored_rows() const { return swizzled ? round_up(rows, kTileRows) : rows; }
  CAKE_INLINE u32 stored_cols() const { return swizzled ? round_up(blocks, kTileBlocks) : blocks; }

  CAKE_INLINE u8* at(u32 row, u32 block) const {
    if (!swizzled) return data + (u64(row) * blocks + block);
    const u64 tile = u64(row / kTileRows) * ceil_div(blocks, kTileBlocks) + block / kTileBlocks;
    return data + tile * kTileBytes + (row % 32 * 16 + row % 128 / 32 * 4 + block % 4);
  }

  // `store` takes an address, a u8, and whether to store it.
  template <class Store>
  CAKE_KERNEL_INLINE void put(u32 row, u32 block, u32 bits, Store store) const {
    store(at(row, block), u8(bits), true);
  }

  CAKE_INLINE bool has_padding() const {
    return swizzled && (rows % kTileRows != 0 || blocks % kTileBlocks != 0);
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
        last_word[live] = last_word[max(live, 2u)] = last_word[3] = 0;
      }
    }
  }
};

// A matrix of 32-bit words: each is a float or, packed, the exponents of four blocks of a row.
struct WordScales : ScaleCount {
  u8* data;
  Layout layout;

  CAKE_INLINE WordScales(u8* first, ScaleCount count, Layout layout, u32 expert = 0)
      : ScaleCount(count), layout(layout) {
    data = first + expert * words() * 4;
  }

  CAKE_INLINE bool packed() const { return layout == Layout::kPacked; }
  CAKE_INLINE u32 stored_cols() const { return packed() ? ceil_div(blocks, 4) : blocks; }
  CAKE_INLINE u32 row_stride() const { return layout == Layout::kLinear ? blocks : 1; }
  CAKE_INLINE u32 col_stride() const { return layout == Layout::kLinear ? 1 : stored_rows(); }
  CAKE_INLINE u64 words() const { return u64(stored_rows()) * stored_cols(); }

  // `store` takes an address, a u8 or a u32, and whether to store it.
  template <class Store>
  CAKE_KERNEL_INLINE void put(u32 row, u32 block, u32 bits, Store store) const {
    u8* const word = at(row, packed() ? block / 4 : block);
    store(word + block % 4, u8(bits >> 23), packed());
    store(word, bits, !packed());
  }

  CAKE_INLINE bool has_padding() const { return packed() && blocks % 4 != 0; }

  template <class ZeroWord>
  CAKE_KERNEL_INLINE void zero_padding(u64 worker, u64 workers, ZeroWord) const {
#pragma unroll 1
    for (u64 row = worker; row < rows; row += workers) {
      u8* const last_word = at(row, blocks / 4);
      last_word[blocks % 4] = last_word[max(blocks % 4, 2u)] = last_word[3] = 0;
    }
  }

 private:
  CAKE_INLINE u32 stored_rows() const {
    return layout >= Layout::kColumnMajorAligned ? round_up(rows, 4) : rows;
  }
  CAKE_INLINE u8* at(u32 row, u32 col) const {
    return data + (u64(row) * row_stride() + u64(col) * col_stride()) * 4;
  }
};

template <const Format& kFormat>
using ScalesOf = If<kFormat.has_byte_scales(), ByteScales, WordScales>;

}  // namespace cake
