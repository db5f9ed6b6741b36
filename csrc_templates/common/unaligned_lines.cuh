// Stores short lines that may start at any address, writing each sector of the L2 only once.
#pragma once

#include "common/ptx.cuh"

namespace cake {

// A warp holds eight lines, `stride` bytes apart. Four lanes hold each line, which is made of
// kStrips strips of a run from each lane. The whole warp must call this.
template <int kWarps, int kStrips, int N>
CAKE_DEVICE void store_unaligned_lines(u8* first, u32 stride,
                                       const ptx::Words<N> (&runs)[kStrips]) {
  constexpr u32 kLines = 8, kLineBytes = 16 * N * kStrips, kSectorBytes = 32;
  __shared__ ptx::Words<N> of_warps[kWarps][kLines][kStrips][4];
  auto& lines = of_warps[threadIdx.x / kWarpSize];
  const u32 lane = threadIdx.x % kWarpSize;
  __syncwarp();
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) lines[lane / 4][strip][lane % 4] = runs[strip];
  __syncwarp();

  // A line is a head up to the first boundary, whole sectors, and a tail.
  constexpr u32 kWholeBytes = kLineBytes - kSectorBytes;
  const auto start_of = [&](u32 line) { return first + u64(line) * stride; };
  const auto head_of = [&](u32 line) -> u32 { return -u64(start_of(line)) % kSectorBytes; };
  if constexpr (kWholeBytes > 0) {
#pragma unroll
    for (u32 pass = 0; pass < N * kStrips; ++pass) {
      const u32 at = 4 * (pass * kWarpSize + lane), line = at / kLineBytes;
      const bool whole = at % kLineBytes < kWholeBytes;
      const u32 byte = whole ? head_of(line) + at % kLineBytes : 0;
      const u32* const words = reinterpret_cast<const u32*>(lines[line]) + byte / 4;
      const ptx::Words<1> word{__funnelshift_r(words[0], words[1], 8 * byte)};
      ptx::store_if(whole, start_of(line) + byte, word);
    }
  }

  // Head and tail together have a byte for each lane.
#pragma unroll
  for (u32 line = 0; line < kLines; ++line) {
    const u32 byte = lane < head_of(line) ? lane : kWholeBytes + lane;
    start_of(line)[byte] = reinterpret_cast<const u8*>(lines[line])[byte];
  }
}

}  // namespace cake
