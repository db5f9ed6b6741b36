// Writes the codes and scales of one tile of a quantized matrix.
#pragma once

#include "common/formats/scale_layouts.h"
#include "common/global_memory.cuh"

namespace cake {

struct StoreIf {
  bool live;

  CAKE_DEVICE void operator()(u8* to, u8 byte, bool wanted) const {
    ptx::store_if(live && wanted, to, byte);
  }
  CAKE_DEVICE void operator()(u8* to, u32 word, bool wanted) const {
    ptx::store_if(live && wanted, to, Words<1>{word});
  }
};

// Blocks run along the kRows x kCols tile's rows, so for the colwise side all coordinates are those
// of the transpose.
template <const Format& kFormat, class Memory, int kRows, int kCols, bool kGatherScales>
struct TileWriter {
  using Stored = If<kFormat.has_byte_scales(), u8, u32>;
  static constexpr u32 kBlock = kFormat.block, kBlocks = ceil_div(kCols, kBlock);
  static constexpr u32 kGathered = kGatherScales ? kRows * kBlocks : 1;

  u8* codes;
  ScalesOf<kFormat> scales;
  u32 width;
  u32 top, left;             // where the tile starts
  int live_rows, live_cols;  // how far the data goes from there
  Stored* gathered;          // kGathered of them, in shared memory

  CAKE_DEVICE u8* at(int row, int col) const {
    return codes +
           (u64(top + row) * bytes_of_codes(kFormat, width) + bytes_of_codes(kFormat, left + col));
  }

  template <class Codes>
  CAKE_DEVICE void write_codes(int row, int col, Codes run) const {
    Memory::store(at(row, col), run,
                  row < live_rows ? bytes_of_codes(kFormat, live_cols - col) : 0);
  }

  // Every thread of a block may call this. The one at its start writes.
  CAKE_DEVICE void write_scale(int row, int col, u32 scale) const {
    const bool starts_block = u32(col) % kBlock == 0;
    if constexpr (kGatherScales) {
      if (starts_block) gathered[row * kBlocks + u32(col) / kBlock] = scale;
    } else {
      put(starts_block && row < live_rows && col < live_cols, row, u32(col) / kBlock, scale);
    }
  }

  // A barrier must come first.
  template <int kThreads>
  CAKE_DEVICE void flush_scales() const {
    write_all_scales<kThreads>([&](int row, int block) { return gathered[row * kBlocks + block]; });
  }

  // The one scale of a tile that is a square block, or of a whole matrix.
  CAKE_DEVICE void write_only_scale(u32 scale) const {
    const bool first =
        kFormat.scope == Scope::kSquare ? live_rows > 0 && live_cols > 0 : !top && !left;
    scales.put(top / kBlock, left / kBlock, scale, StoreIf{first && threadIdx.x == 0});
  }

  template <int kThreads>
  CAKE_DEVICE void zero_scales() const {
    if constexpr (kFormat.scope == Scope::kSquare) {
      write_only_scale(0);
    } else {
      write_all_scales<kThreads>([](int, int) { return 0; });
    }
  }

 private:
  // In the order of the default layout's addresses, so that a warp's stores fall in few sectors.
  template <int kThreads, class ScaleOf>
  CAKE_DEVICE void write_all_scales(ScaleOf scale_of) const {
    constexpr bool kSwizzled = kFormat.has_byte_scales();
    constexpr u32 kWord = kSwizzled ? min(kBlocks, 4u) : 1;
    constexpr u32 kLine = kSwizzled ? min(kRows, 32) : kRows, kGroups = kRows / kLine;
#pragma unroll
    for (u32 first = 0; first < kRows * kBlocks; first += kThreads) {
      const u32 i = first + threadIdx.x, word = i / kWord;
      if (i >= kRows * kBlocks) break;
      const int row = word % kGroups * kLine + word / kGroups % kLine;
      const int block = word / kRows * kWord + i % kWord;
      put(row < live_rows && int(block * kBlock) < live_cols, row, block, scale_of(row, block));
    }
  }

  CAKE_DEVICE void put(bool live, u32 row, u32 block, u32 scale) const {
    scales.put(top + row, left / kBlock + block, scale, StoreIf{live});
  }
};

}  // namespace cake
