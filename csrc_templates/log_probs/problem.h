// What the kernels and the binding agree on.
#pragma once

#include "common/rows/strided.h"
#include "log_probs/gradient.h"

namespace cake::log_probs {

enum class Stage { kStats, kFinish, kGrad };

CAKE_INLINE constexpr Stage stage_named(const char* name) {
  return look_up<Stage>(
      "stage", name,
      {{"stats", Stage::kStats}, {"finish", Stage::kFinish}, {"grad", Stage::kGrad}});
}

// Takes the place of one more row, after a rank's partials.
struct Shard {
  i64 start, width, unused[2];
};

static_assert(sizeof(Shard) == sizeof(TokenPartial));

// An extra that was not asked for is null.
struct Results {
  float *log_probs, *entropy;
  i64* predicted;
  float *mean_logits, *log_sum_sq_probs;
};

struct Args {
  u32 rows, cols;
  const i64* target;
  i64 ignore_index;
  u32 first_class;  // that of column 0
  LogitTransform transform;

  StridedRows logits, grad;
  TokenPartial* partials;  // [parts, rows], or [parts, rows + 1] with has_shards
  u32 parts;
  bool has_shards;

  TokenPartial* merged;  // if not null, `finish` writes only this
  Shard* own_shard;      // and this, if it is not null either
  RowSoftmax* softmax;
  Results results;

  const float *log_probs_grad, *entropy_grad;  // null for 0

  CAKE_INLINE bool is_ignored(u32 row) const { return target[row] == ignore_index; }

  CAKE_INLINE const TokenPartial& partial(u32 part, u32 row) const {
    return partials[u64(part) * (rows + has_shards) + row];
  }
  CAKE_INLINE const Shard& shard(u32 part) const {
    return reinterpret_cast<const Shard&>(partial(part, rows));
  }
};

constexpr int kFinishThreads = 256;

}  // namespace cake::log_probs
