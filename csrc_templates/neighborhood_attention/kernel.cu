// Neighborhood attention and its gradients. A CTA takes a tile of one head's slots, and a team of
// lanes one slot at a time. Neighbouring teams read mostly the same rows, which the L1 serves.
// Each gradient is a sum over its own window, so there are no atomics.
#include "neighborhood_attention/team.cuh"

namespace cake::neighborhood_attention {

constexpr int kResident = max(config::resident_threads / config::threads, 1);
constexpr int kWideResident = max(384 / config::threads, 1);

// CTAs go head by head, so that together they read whole tokens of a transposed tensor.
template <Fit kFit>
struct Tile {
  const Band& band;
  HeadAttention<kFit> head;
  u32 index;

  static CAKE_DEVICE Tile of_cta(const Args& args) {
    const u32 tile = args.per_tile.divide(blockIdx.x), batch = args.per_batch.divide(tile);
    return {args.band, {args, batch, blockIdx.x - tile * args.heads}, tile - batch * args.tiles};
  }

  // Calls `body(slot, window)` for `count` slots, of which the first may lie before the head's. In
  // the last round, some teams get a window that does not exist.
  template <bool kPrefetches = true, class Body>
  CAKE_DEVICE void for_each_slot(int first, int count, Body body) const {
    const int end = min<int>(first + count, band.slots());
    const auto window_of = [&](int slot) { return band.window_of(slot < end ? slot : -1); };
    if (kPrefetches && config::prefetch >= 2)
      head.prefetch(window_of(first + threadIdx.y).position);
#pragma unroll 1
    for (int round = first; round < end; round += blockDim.y) {
      const int slot = round + threadIdx.y;
      if (kPrefetches && config::prefetch == 1) head.prefetch(window_of(slot).position);
      if (kPrefetches && config::prefetch >= 2 && round + int(blockDim.y) < end)
        head.prefetch(window_of(slot + blockDim.y).position);
      body(slot, window_of(slot));
    }
  }
};

template <Fit kFit>
CAKE_DEVICE void run_queries(const Args& args) {
  wait_for_previous_kernel();
  const auto tile = Tile<kFit>::of_cta(args);
  tile.for_each_slot(tile.index * config::tile_rows, config::tile_rows,
                     [&](int slot, Window window) {
                       if constexpr (config::backward) {
                         const QueryStats stats =
                             tile.head.differentiate_query(window, [](const Step&, Weights) {});
                         if (window.exists && threadIdx.x == 0) tile.head.stats()[slot] = stats;
                       } else {
                         tile.head.attend(window);
                       }
                     });
}

template <Fit kFit>
CAKE_DEVICE void run_keys(const Args& args) {
  if constexpr (config::backward) {
    wait_for_previous_kernel();
    const auto tile = Tile<kFit>::of_cta(args);
    tile.for_each_slot(
        tile.index * config::tile_rows, config::tile_rows, [&](int slot, Window window) {
          tile.head.differentiate_key(window, [&](const Step& step) {
            const u32 query =
                window.exists && step.has_own() ? slot - window.before + step.own() : 0;
            return tile.head.recompute_weights(step, tile.head.stats()[query]);
          });
        });
  }
}

// Both halves of backward, for a small window. The tile's queries, and those within the radius of
// it, leave their weights in shared memory for its keys.
template <Fit kFit>
CAKE_DEVICE void run_fused(const Args& args) {
  if constexpr (config::backward) {
    __shared__ Weights table[config::tile_rows][2 * kMaxFusedRadius + 1];
    wait_for_previous_kernel();
    const auto tile = Tile<kFit>::of_cta(args);
    const int radius = args.band.radius, keys = config::tile_rows - 2 * radius;
    const int first_key = tile.index * keys, first_query = first_key - radius;
    const auto weights_of = [&](int query, int key) -> Weights& {
      return table[query - first_query][key - query + radius];
    };

    tile.for_each_slot(first_query, config::tile_rows, [&](int query, Window window) {
      const bool records = window.exists && threadIdx.x < kStepRows;
      window.exists &= u32(query - first_key) < keys;  // the others' gradients are another tile's
      tile.head.differentiate_query(window, [&](const Step& step, Weights weights) {
        if (records && step.has_own())
          weights_of(query, query - window.before + step.own()) = weights;
      });
    });
    __syncthreads();

    tile.template for_each_slot<false>(first_key, keys, [&](int key, Window window) {
      tile.head.differentiate_key(window, [&](const Step& step) {
        if (!window.exists || !step.has_own()) return Weights{};
        return weights_of(key - window.before + step.own(), key);
      });
    });
  }
}

#define CAKE_KERNEL(name, resident, ...)                                  \
  extern "C" __global__ void __launch_bounds__(config::threads, resident) \
      neighborhood_attention_##name(const __grid_constant__ Args args) {  \
    __VA_ARGS__(args);                                                    \
  }

CAKE_KERNEL(queries_aligned, config::backward ? kWideResident : kResident,
            run_queries<Fit::kAligned>)
CAKE_KERNEL(keys_aligned, kWideResident, run_keys<Fit::kAligned>)
CAKE_KERNEL(fused, kResident, run_fused<Fit::kAligned>)
CAKE_KERNEL(queries_any, 1, run_queries<Fit::kAny>)
CAKE_KERNEL(keys_any, 1, run_keys<Fit::kAny>)

}  // namespace cake::neighborhood_attention

template __global__ void cake::declare_block<config::threads, 0>();
