// Neighborhood attention and its gradients. A CTA takes a tile of one head's slots, and a team of
// lanes one slot at a time. Neighbouring teams read mostly the same rows, which the L1 serves.
// Each gradient is a sum over its own window, so there are no atomics.
#include "neighborhood_attention/team.cuh"

namespace cake::neighborhood_attention {

constexpr int kTileRows = config::tile_rows;
constexpr int kResident = max(config::resident_threads / config::threads, 1);
// Backward's two kernels for wide windows hold more rows, so they get more registers.
constexpr int kWideResident = max(384 / config::threads, 1);

using Aligned = HeadAttention<Fit::kAligned, config::rows_in_flight>;
using AlignedKeys = HeadAttention<Fit::kAligned, 1>;
using Any = HeadAttention<Fit::kAny, 1>;

// CTAs go head by head, so that together they read whole tokens of a transposed tensor.
template <class Head>
struct Tile {
  const Band& band;
  Head head;
  int index;

  static CAKE_DEVICE Tile of_cta(const Args& args) {
    const u32 tile = args.per_tile.divide(blockIdx.x), batch = args.per_batch.divide(tile);
    const Head head(args, batch, blockIdx.x - tile * args.heads);
    return {args.band, head, int(tile - batch * args.tiles)};
  }

  // Calls `body(slot, window)` for `count` slots, of which the first may lie before the head's. In
  // the last round, some teams get a window that does not exist. Most loads repeat another team's
  // and so keep few bytes in flight, which a prefetch of the next round's rows makes up for.
  template <class Body>
  CAKE_DEVICE void for_each_slot(int first, int count, bool prefetches, Body body) const {
    const int end = min<int>(first + count, band.slots()), teams = blockDim.y;
    const auto window_of = [&](int slot) {
      Window window = band.window_of(max(min(slot, end - 1), 0));
      window.exists &= slot >= 0 && slot < end;
      return window;
    };
    if (prefetches) head.prefetch(window_of(first + threadIdx.y));
#pragma unroll 1
    for (int round = first; round < end; round += teams) {
      const int slot = round + threadIdx.y;
      if (prefetches && round + teams < end) head.prefetch(window_of(slot + teams));
      body(slot, window_of(slot));
    }
  }
};

template <class Head>
CAKE_DEVICE void run_queries(const Args& args) {
  wait_for_previous_kernel();
  const auto tile = Tile<Head>::of_cta(args);
  const Head& head = tile.head;
  tile.for_each_slot(tile.index * kTileRows, kTileRows, true, [&](int query, Window window) {
    if constexpr (config::backward) {
      const QueryStats stats = head.differentiate_query(window, [](const Step&, Weights) {});
      if (window.exists && threadIdx.x == 0) head.stats()[query] = stats;
    } else {
      head.attend(window);
    }
  });
}

template <class Head>
CAKE_DEVICE void run_keys(const Args& args) {
  if constexpr (config::backward) {
    wait_for_previous_kernel();
    const auto tile = Tile<Head>::of_cta(args);
    const Head& head = tile.head;
    tile.for_each_slot(tile.index * kTileRows, kTileRows, true, [&](int key, Window window) {
      head.differentiate_key(window, [&](const Step& step) {
        const int query = window.exists && step.has_own() ? key + step.own_offset() : 0;
        return head.recompute_weights(step, head.stats()[query]);
      });
    });
  }
}

// Both halves of backward, for a small window. The tile's queries, and those within the radius of
// it, leave their weights in shared memory for its keys.
template <class Head>
CAKE_DEVICE void run_fused(const Args& args) {
  if constexpr (config::backward) {
    __shared__ Weights table[kTileRows][2 * kMaxFusedRadius + 1];
    wait_for_previous_kernel();
    const auto tile = Tile<Head>::of_cta(args);
    const int radius = args.band.radius, keys = kTileRows - 2 * radius;
    const int first_key = tile.index * keys, first_query = first_key - radius;
    const auto weights_of = [&](int query, int key) -> Weights& {
      return table[query - first_query][key - query + radius];
    };

    tile.for_each_slot(first_query, kTileRows, true, [&](int query, Window window) {
      const bool records = window.exists && threadIdx.x < kStepRows;
      window.exists &= u32(query - first_key) < keys;  // the others' gradients are another tile's
      tile.head.differentiate_query(window, [&](const Step& step, Weights weights) {
        if (records && step.has_own()) weights_of(query, query + step.own_offset()) = weights;
      });
    });
    __syncthreads();

    tile.for_each_slot(first_key, keys, false, [&](int key, Window window) {
      tile.head.differentiate_key(window, [&](const Step& step) {
        if (!window.exists || !step.has_own()) return Weights{};
        return weights_of(key + step.own_offset(), key);
      });
    });
  }
}

#define CAKE_KERNEL(name, resident, run)                                  \
  extern "C" __global__ void __launch_bounds__(config::threads, resident) \
      neighborhood_attention_##name(const __grid_constant__ Args args) {  \
    run(args);                                                            \
  }

CAKE_KERNEL(queries_aligned, config::backward ? kWideResident : kResident, run_queries<Aligned>)
CAKE_KERNEL(keys_aligned, kWideResident, run_keys<AlignedKeys>)
CAKE_KERNEL(fused, kResident, run_fused<Aligned>)
CAKE_KERNEL(queries_any, 1, run_queries<Any>)
CAKE_KERNEL(keys_any, 1, run_keys<Any>)

}  // namespace cake::neighborhood_attention

template __global__ void cake::declare_block<config::threads, 0>();
