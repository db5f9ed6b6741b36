// What the kernels and the binding agree on.
#pragma once

#include "common/rows/strided.h"

namespace cake::moe_rows {

constexpr u32 kMaxExperts = 4096, kChunkCols = 8;

enum class Stage { kSort, kGather, kCombine, kSumExperts };

CAKE_INLINE constexpr Stage stage_named(const char* name) {
  return look_up<Stage>("stage", name,
                        {{"sort", Stage::kSort},
                         {"gather", Stage::kGather},
                         {"combine", Stage::kCombine},
                         {"sum_experts", Stage::kSumExperts}});
}

// Slot t * top_k + k is token t's k-th choice. An expert's rows keep the order of their slots.
// Those whose id is out of range come last, after every expert's end, and are never read.
struct Args {
  u32 count, tokens, top_k, experts, cols;  // `count` is that of the slots, and of the rows
  FastDivisor per_token;
  const void* ids;
  bool has_wide_ids;
  const int* expert_map;  // may be null; this rank's expert for each of the first `mapped_ids`
  u32 mapped_ids;
  int* ends;    // of each expert, and then a zero for the grouped GEMMs to count their tiles with
  int* slots;   // of each row
  int* rows;    // of each slot
  u32* counts;  // the sort's workspace: each CTA's histogram
  const void* from;
  const float* weights;  // of each slot; may be null
  void* to;

  CAKE_INLINE u32 bins() const { return experts + 1; }
  CAKE_INLINE u32 bin_of(u32 slot) const {
    const i64 id =
        has_wide_ids ? static_cast<const i64*>(ids)[slot] : static_cast<const int*>(ids)[slot];
    if (expert_map) return u64(id) < mapped_ids ? min<u32>(expert_map[id], experts) : experts;
    return min<u64>(id, experts);
  }

  // These keep within the tensors, whatever the indices hold.
  CAKE_INLINE u32 end_of(u32 expert) const { return min<u32>(ends[expert], count); }
  CAKE_INLINE u32 start_of(u32 expert) const { return expert ? end_of(expert - 1) : 0; }
  CAKE_INLINE u32 slot_of(u32 row) const { return min<u32>(slots[row], count - 1); }
};

constexpr u32 kMaxSortCtas = 64;

// A CTA of sum_experts takes this many chunks of columns, with this many threads down each.
constexpr int kSumChunks = 8, kSumTeams = 32;

}  // namespace cake::moe_rows
