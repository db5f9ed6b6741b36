// What the kernels and the binding agree on: the arguments, and which keys a query sees.
#pragma once

#include "common/rows/softmax.h"
#include "common/rows/strided.h"

namespace cake::neighborhood_attention {

constexpr int kLog2MaxCols = 8, kMaxCols = 1 << kLog2MaxCols;

// The keys that a query sees. The band is symmetric, so they are also the queries that see a key.
struct Window {
  u32 position;
  u32 first, last;    // positions
  u32 before, count;  // how many neighbours precede `position`, and how many there are with it
  bool exists;
};

// Positions that are a multiple of the dilation apart make a chain, and see only each other. Work
// goes by slot: the first chain's positions, then the second's, and so on. A window is then a range
// of slots at any dilation. A chain's last slot may be empty.
struct Band {
  u32 length, dilation, chain_slots, radius;
  FastDivisor per_chain;

  static CAKE_INLINE Band of(i64 length, i64 window, i64 dilation) {
    dilation = min(dilation, length);
    const i64 chain_slots = ceil_div(length, dilation), radius = min(window / 2, chain_slots - 1);
    return {u32(length), u32(dilation), u32(chain_slots), u32(radius),
            FastDivisor::of(chain_slots)};
  }

  CAKE_INLINE u32 slots() const { return dilation * chain_slots; }
  CAKE_INLINE u32 longest_window() const { return min(2 * radius + 1, chain_slots); }

  // An empty slot gets the window of the one before it, which is safe to read.
  CAKE_INLINE Window window_of(u32 slot) const {
    const u32 chain = per_chain.divide(slot);
    const u32 chain_length = chain_slots - (chain + slots() - dilation >= length);
    const u32 index = min(slot - chain * chain_slots, chain_length - 1);
    const u32 position = chain + index * dilation;
    const u32 before = min(index, radius), after = min(chain_length - 1 - index, radius);
    return {position, position - before * dilation, position + after * dilation,
            before,   before + after + 1,           slot == chain * chain_slots + index};
  }
};

// A tensor of [batch, heads, length, dim] with dense rows. Strides are in bytes.
struct Heads {
  u8* data;
  i64 batch_stride, head_stride, row_stride;

  CAKE_INLINE u8* head(u32 batch, u32 head) const {
    return data + batch * batch_stride + head * head_stride;
  }
};

// What a query and a key give to the gradients: v's is a sum of `probability` times the result's
// gradient, and q's and k's are sums of `product_grad` times the other of the two.
struct alignas(8) Weights {
  float probability, product_grad;
};

// What backward keeps of a query's softmax. `delta` is the mean of its probabilities' gradients,
// weighted by those probabilities.
struct QueryStats {
  float max, inverse_sum, delta;

  template <class Math>
  CAKE_KERNEL_INLINE Weights weights(float score, float probability_grad, float scale) const {
    const float probability = Math::exp(score - max) * inverse_sum;
    return {probability, probability * (probability_grad - delta) * scale};
  }
};

struct Args {
  u32 batch, heads, cols;
  Band band;
  float scale;
  Heads q, k, v, out;  // in backward, `out` is the result's gradient
  Heads q_grad, k_grad, v_grad;
  QueryStats* stats;  // [batch, heads, slots]

  // For the GPU: how many tiles a head has, and what divides a CTA's index.
  u32 tiles;
  FastDivisor per_tile, per_batch;

  CAKE_INLINE QueryStats* stats_of(u32 batch, u32 head) const {
    return stats + u64(batch * heads + head) * band.slots();
  }
};

// A team takes this many neighbours in a step, and has at least as many lanes.
constexpr int kStepRows = 8;
// Backward is one kernel up to this radius.
constexpr int kMaxFusedRadius = 7;

// The columns that a lane of the aligned kernels loads at once.
CAKE_INLINE constexpr int run_cols(Dtype dtype, int cols_per_thread) {
  return min(cols_per_thread, 16 / bytes_of(dtype));
}

}  // namespace cake::neighborhood_attention
