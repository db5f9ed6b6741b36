// What the kernels and the binding agree on: the arguments and the launch geometry.
#pragma once

#include "common/rows/normalize.h"
#include "common/rows/partial_sums.h"
#include "common/rows/strided.h"

namespace cake::rope {

struct Form {
  bool backward, norms, caches;
  Dtype dtype, angle_dtype;
  bool interleaved, per_column;
  WeightType weight;
  bool fp8_cache;

  // Without a norm, backward only rotates the gradient the other way.
  CAKE_INLINE constexpr bool differentiates_norm() const { return backward && norms; }
  CAKE_INLINE constexpr bool has_weight() const { return norms && weight.exists; }
  CAKE_INLINE constexpr int streams() const { return caches ? 3 : 2; }
};

// Two leading dimensions, such as the batch and the sequence. In a cache, a block and a place in
// it.
struct Token {
  u32 outer, inner;
};

struct TokenIndex {
  u32 inner_size;
  FastDivisor per_outer;

  static CAKE_INLINE TokenIndex of(u32 inner_size) {
    return {inner_size, FastDivisor::of(max(inner_size, 1u))};
  }

  CAKE_INLINE Token split(u32 index) const {
    const u32 outer = per_outer.divide(index);
    return {outer, index - outer * inner_size};
  }
};

// A tensor of dense rows, with its strides in elements.
struct Heads {
  void* data;
  i64 outer, inner, head;

  template <class Element>
  CAKE_INLINE Element* at(Token token, u32 head_index) const {
    return static_cast<Element*>(data) +
           (token.outer * outer + token.inner * inner + head_index * head);
  }
};

// A position or a slot for each token.
struct Indices {
  static constexpr u32 kOutside = ~0u;

  const void* data;
  u32 limit;
  bool are_wide;

  // An index is two words, of which the second is zero unless they `are_wide`.
  CAKE_INLINE const u32* words_of(u32 token) const {
    return static_cast<const u32*>(data) + (u64(token) << are_wide);
  }
  CAKE_INLINE u32 checked(u32 low, u32 high) const { return high || low >= limit ? kOutside : low; }

  CAKE_INLINE u32 at(u32 token) const {
    return data ? checked(words_of(token)[0], are_wide ? words_of(token)[1] : 0) : kOutside;
  }
};

// Q, K or V. The last is only copied into its cache. In backward, `out` is the gradient of `in`.
struct Stream {
  Heads in, out;
  u32 heads;
  u32 first_cta, ctas;  // or tasks of the CPU
  TokenIndex teams;     // as `outer` the token, and as `inner` which of its teams
  const void* weight;

  Heads cache;
  const float* scale;  // of an FP8 cache; null is 1

  Heads grad;
  void* weight_grad;
};
enum StreamIndex { kQ, kK, kV };

struct Args {
  u32 tokens, cols, pairs;
  TokenIndex token_index;
  Heads cos, sin;
  Indices positions;  // if it has data, the angles are tables, with `inner` between their rows
  float eps, weight_offset;
  Indices slots;
  TokenIndex slot_index;
  float* workspace;  // a row of sums for each CTA; null if the weights' gradients are not wanted
  u32 partials;
  Stream stream[3];
  TokenIndex token_teams;  // as a stream's `teams`, but those of all the streams

  CAKE_INLINE int stream_of(Form form, u32 cta) const {
    return (cta >= stream[kK].first_cta) + (form.caches && cta >= stream[kV].first_cta);
  }

  CAKE_INLINE PartialSums partial_sums() const {
    const Stream &q = stream[kQ], &k = stream[kK];
    return {cols,
            cols,
            k.weight_grad ? 2u : 1u,
            {{workspace, q.ctas, q.weight_grad},
             {workspace + u64(k.first_cta) * cols, k.ctas, k.weight_grad}}};
  }

  // Shares `count` CTAs between Q and K by their heads. Each gets one at least.
  CAKE_INLINE void share_ctas(u32 count) {
    Stream &q = stream[kQ], &k = stream[kK];
    k.ctas = min<u64>(max<u64>(u64(count) * k.heads / max(q.heads + k.heads, 1u), 1), count - 1);
    q.ctas = k.first_cta = count - k.ctas;
  }
};

constexpr u32 kLog2MaxCols = 13;  // so that a head's sums for the weight fit in shared memory
constexpr u32 kMaxCols = 1 << kLog2MaxCols;

// In the general kernel a warp takes a head.
CAKE_INLINE constexpr BlockShape general_block(u32 threads, u32 cols) {
  return {kWarpSize, 0, int(min(threads / kWarpSize, kMaxCols / cols))};
}

// Else a team of lanes takes some heads of a token, with a run of columns for each lane.
CAKE_INLINE constexpr BlockShape team_block(u32 threads, u32 runs) {
  int lanes = 1;
  while (lanes < runs) lanes *= 2;
  return {lanes, 0, int(threads / lanes)};
}

// Or a lane takes a run of this many columns from each half.
constexpr int kTileRunCols = 8;

}  // namespace cake::rope
