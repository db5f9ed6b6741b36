// What the kernels and the binding agree on.
#pragma once

#include "common/rows/strided.h"

namespace cake::embedding {

// A thread takes this many bytes of a row.
constexpr u32 kChunkBytes = 16;

// The order of a row's sum, which depends on nothing but that row's tokens. They are cut into
// pieces of kPieceTokens, and the last piece also takes what is left over. A piece is added up in
// the order of its tokens. The pieces' sums are then added kFanIn at a time, until one remains.
constexpr u32 kPieceTokens = 16, kFanIn = 16;

CAKE_INLINE constexpr u32 pieces_of(u32 tokens) { return max(tokens / kPieceTokens, 1u); }

// A CTA of the sort takes at most kMaxBins rows, and each of its warps reads kBatch ids at a time.
constexpr u32 kSortWarps = 32, kSortThreads = kSortWarps * kWarpSize, kMaxBins = 512, kBatch = 512;

struct SortShared {
  u32 histograms[kSortWarps][kMaxBins], starts[kMaxBins + 1];
  u32 below[kSortWarps];           // how many of each warp's tokens belong to earlier CTAs
  u32 warp_sums[kSortWarps];       // of the counts of each warp's rows
  u16 queues[kSortWarps][kBatch];  // the tokens' low bits
};

// After the sort, a thread is dealt this many entries to sum, or this many rows to fill if unused.
constexpr u32 kSegmentTokens = 16, kFillRows = 4;

// A token in sorted order: it is number `rank` of the `count` that have the id `row`.
struct alignas(16) Entry {
  u32 token, row, rank, count;
};

struct alignas(16) Summary {
  u32 entries;     // padding has none
  u32 has_bad_id;  // then nothing is summed, and every row is filled with NaN
};

// The parts of backward's workspace. A piece of a row that has several is at least kPieceTokens
// long, so its first entry's index over kPieceTokens is a slot of its own.
struct Workspace {
  Summary* summary;
  Entry* entries;  // [tokens]
  void* partials;  // [slots, chunks], each a chunk's sums in FP32
  u32* arrivals;   // [slots, chunks]
  u8* is_used;     // [rows]
};

struct Args {
  u32 tokens, rows, cols, chunks;  // the weight is [rows, cols], and a row has that many chunks
  const void* ids;
  bool has_wide_ids;
  bool is_aligned;    // `from` and `to` have whole chunks, at multiples of 16 bytes
  u32 stripe_chunks;  // a GPU finishes a stripe of the columns before it starts the next
  FastDivisor per_stripe;
  StridedRows from;  // the weight, or the result's gradient
  StridedRows to;    // the result, or the weight's gradient

  // Only backward has these, and the CPU only the first.
  u32 padding_row;  // `rows` if there is none
  Workspace workspace;
  u32 sort_bits, bins;  // the sort has 2^sort_bits CTAs, and each takes `bins` rows
  u32 prefetch_bytes;   // of the start of `from`
  u32 sum_ctas;         // the CTAs of a stripe that come before those that fill unused rows

  CAKE_INLINE i64 id(u32 token) const {
    return has_wide_ids ? static_cast<const i64*>(ids)[token] : static_cast<const int*>(ids)[token];
  }
  CAKE_INLINE bool is_in_range(i64 id) const { return u64(id) < rows; }
  CAKE_INLINE u32 batches() const { return ceil_div(tokens, kSortWarps * kBatch); }
  CAKE_INLINE u32 slots() const { return tokens / kPieceTokens; }
};

}  // namespace cake::embedding
