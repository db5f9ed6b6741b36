// Stores short lines that may start at any address, writing each sector of the L2 only once.
#pragma once

#include "common/ptx.cuh"

namespace cake {

// A warp holds eight lines, `stride` bytes apart. Four lanes hold each line, which is made of
// kStrips strips of a run from each lane, and is cut at `room` bytes. The whole warp must call
// this.
template <int kWarps, int kStrips, int N>
CAKE_DEVICE void store_unaligned_lines(u8* first, u32 stride, int room,
                                       const ptx::Words<N> (&runs)[kStrips]) {
  constexpr u32 kLines = 8, kLineBytes = 16 * N * kStrips, kSectorBytes = 32;
  __shared__ ptx::Words<N> per_warp[kWarps][kLines][kStrips][4];
  auto& lines = per_warp[threadIdx.x / kWarpSize];
  const u32 lane = threadIdx.x % kWarpSize;
  __syncwarp();
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) lines[lane / 4][strip][lane % 4] = runs[strip];
  __syncwarp();

  if (room < int(kLineBytes)) {
#pragma unroll 1
    for (int byte = lane; byte < room; byte += kWarpSize) {
#pragma unroll
      for (u32 line = 0; line < kLines; ++line) {
        first[u64(line) * stride + byte] = reinterpret_cast<const u8*>(lines[line])[byte];
      }
    }
    return;
  }

  // A line is a head up to the first boundary, whole sectors, and a tail.
  constexpr u32 kWholeBytes = kLineBytes - kSectorBytes;
  const auto head_of = [](const u8* start) -> u32 { return -u64(start) % kSectorBytes; };
  if constexpr (kWholeBytes > 0) {
    constexpr u32 kLineLanes = kLineBytes / 4, kLinesAtOnce = kWarpSize / kLineLanes;
    const u32 offset = lane % kLineLanes * 4;
    const bool whole = offset < kWholeBytes;
    u8* start = first + u64(lane / kLineLanes) * stride;
#pragma unroll
    for (u32 line = 0; line < kLines; line += kLinesAtOnce, start += u64(kLinesAtOnce) * stride) {
      const u32 byte = whole ? head_of(start) + offset : 0;
      const u32* const words = reinterpret_cast<u32*>(lines[line + lane / kLineLanes]) + byte / 4;
      const ptx::Words<1> word{__funnelshift_r(words[0], words[1], 8 * byte)};
      ptx::store_if(whole, start + byte, word);
    }
  }

  // Head and tail together have a byte for each lane.
  u8* start = first;
#pragma unroll
  for (u32 line = 0; line < kLines; ++line, start += stride) {
    const u32 byte = lane < head_of(start) ? lane : kWholeBytes + lane;
    start[byte] = reinterpret_cast<const u8*>(lines[line])[byte];
  }
}

}  // namespace cake
