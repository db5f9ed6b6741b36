// MXFP8 on the GPU: quantizes runs of BF16 values, and writes a tile's codes and scales.
#pragma once

#include "common/global_memory.cuh"
#include "common/mxfp8.h"
#include "common/ptx.cuh"

namespace cake::mxfp8 {

template <int N>
struct QuantizedRun {
  Words<N / 2> codes;
  u8 scale;
};

template <int kArch>
CAKE_DEVICE u32 encode_four(ptx::bf16x2 first, ptx::bf16x2 second) {
  if constexpr (kArch >= 890) {
    return ptx::round_to_e4m3x4(first, second);
  } else {
    return encode(ptx::low(first)) | encode(ptx::high(first)) << 8 |
           encode(ptx::low(second)) << 16 | encode(ptx::high(second)) << 24;
  }
}

// Each lane brings 2N consecutive values, and neighbouring lanes make up a block.
template <int kArch, int N>
CAKE_DEVICE QuantizedRun<N> quantize(const Words<N>& run) {
  ptx::bf16x2 amax = kLeastAmax;
#pragma unroll
  for (int i = 0; i < N; ++i) amax = ptx::max_magnitude<kArch>(amax, run.word[i]);
#pragma unroll
  for (int lanes = 1; lanes < kBlock / (2 * N); lanes *= 2) {
    amax = ptx::max_magnitude<kArch>(amax, __shfl_xor_sync(~0u, amax, lanes));
  }
  amax = ptx::magnitude(ptx::max_magnitude<kArch>(amax, ptx::swap_halves(amax)));

  // amax * 0 is NaN just where the block is not finite. Scaling in BF16 is exact, but for values
  // that round to zero either way.
  const ptx::bf16x2 inverse = ptx::multiply_add(amax, 0, inverse_scales(amax));
  QuantizedRun<N> result{{}, scale_byte(inverse)};
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    result.codes.word[i] = encode_four<kArch>(ptx::multiply(run.word[2 * i], inverse),
                                              ptx::multiply(run.word[2 * i + 1], inverse));
  }
  return result;
}

// Writes a kRows x kCols tile of one side. Blocks run along its rows, so for the colwise side all
// coordinates are those of the transpose.
template <class Memory, int kRows, int kCols, bool kGatherScales>
struct TileWriter {
  static constexpr int kBlocks = ceil_div(kCols, kBlock), kScales = kRows * kBlocks;

  u8* codes;
  SwizzledScales scales;
  u32 width;
  u32 top, left;             // where the tile starts
  int live_rows, live_cols;  // how far the data goes from there
  u8* gathered;              // kScales bytes of shared memory

  template <int N>
  CAKE_DEVICE void write(int row, int col, const QuantizedRun<N>& run) const {
    const int room = row < live_rows ? live_cols - col : 0;
    const bool starts_block = u32(col) % kBlock == 0;
    if constexpr (kGatherScales) {
      if (starts_block) gathered[row * kBlocks + u32(col) / kBlock] = run.scale;
    } else {
      write_scale(starts_block && room > 0, row, u32(col) / kBlock, run.scale);
    }
    Memory::store(codes + (u64(top + row) * width + (left + col)), run.codes, room);
  }

  // Writes the gathered scales in the order of their addresses, so that a warp's stores fall in few
  // sectors. A barrier must come first.
  template <int kThreads>
  CAKE_DEVICE void flush_scales() const {
    constexpr u32 kWord = lesser(kBlocks, 4), kLine = lesser(kRows, 32), kGroups = kRows / kLine;
#pragma unroll
    for (u32 first = 0; first < kScales; first += kThreads) {
      const u32 i = first + threadIdx.x, word = i / kWord;
      if (i >= kScales) break;
      const int row = word % kGroups * kLine + word / kGroups % kLine;
      const int block = word / kRows * kWord + i % kWord;
      const bool live = row < live_rows && block * kBlock < live_cols;
      write_scale(live, row, block, gathered[row * kBlocks + block]);
    }
  }

 private:
  CAKE_DEVICE void write_scale(bool live, u32 row, u32 block, u8 scale) const {
    ptx::store_if(live, scales.at(top + row, left / kBlock + block), scale);
  }
};

}  // namespace cake::mxfp8
