// Tiles of a grouped GEMM. Only the device knows how many rows each expert has.
#pragma once

#include "common/gemm/grouped.h"
#include "common/gemm/scheduler.cuh"
#include "common/gemm/tile_queue.cuh"
#include "common/rows/reduce.cuh"

namespace cake::gemm {

struct ExpertTile : Tile {
  u32 expert, start, end;  // and its rows
};

// Each expert's rows are cut into strips of kRows, which are numbered through. The lanes of a warp
// count the strips of a few experts each, so all of them must call these.
template <int kRows>
class Strips {
 public:
  struct Owner {
    u32 expert, start, end, first_strip;
  };

  CAKE_DEVICE explicit Strips(const Order& order) : order_(order) {
    const u32 first = threadIdx.x % kWarpSize * per_lane();
    const u32 last = min(first + per_lane(), order.experts);
    u32 own = 0;
#pragma unroll 4
    for (u32 e = first; e < last; ++e) own += count(order.start_of(e), order.end_of(e));
    so_far_ = inclusive_sum(own);
  }

  static CAKE_DEVICE u32 count(u32 start, u32 end) {
    return ceil_div(u32(max(int(end - start), 0)), kRows);
  }
  CAKE_DEVICE u32 total() const { return __shfl_sync(~0u, so_far_, kWarpSize - 1); }

  CAKE_DEVICE Owner owner_of(u32 strip) const {
    const u32 lane = __popc(__ballot_sync(~0u, so_far_ <= strip)), first = lane * per_lane();
    const u32 earlier = __shfl_sync(~0u, so_far_, lane - 1);
    Owner owner{first, order_.start_of(first), order_.end_of(first), lane ? earlier : 0};
    while (owner.first_strip + count(owner.start, owner.end) <= strip) {
      owner = {owner.expert + 1, owner.end, order_.end_of(owner.expert + 1),
               owner.first_strip + count(owner.start, owner.end)};
    }
    return owner;
  }

 private:
  CAKE_DEVICE u32 per_lane() const { return ceil_div(order_.experts, kWarpSize); }

  const Order order_;
  u32 so_far_;  // the strips of this lane's experts, and of those before them
};

// For a streaming kernel, whose grid has room along y for the most strips of kRows. If this CTA has
// one, it calls `body(mlp, expert, top, source)` with what `StreamingGemm` takes.
template <int kRows, bool kGathers, class Body>
CAKE_DEVICE void on_own_strip(const GroupedArgs& args, Body body) {
  const Order& order = args.order;
  const Strips<kRows> strips(order);
  if (blockIdx.y >= strips.total()) return;
  const auto owner = strips.owner_of(blockIdx.y);
  Projection mlp = args.mlp;
  mlp.tokens = owner.end;
#pragma unroll
  for (Rows& weight : mlp.weight) weight.data += owner.expert * args.expert_stride;
  body(mlp, owner.expert, owner.start + (blockIdx.y - owner.first_strip) * kRows, [&](u32 row) {
    return kGathers ? min(order.token_of(row, owner.end), order.tokens - 1) : row;
  });
}

// A load from global memory returns only after the gathers before it, so the experts' ends are kept
// in the shared memory that the stages leave, if they fit.
template <const Tiling& kTiling>
class SharedEnds {
 public:
  static CAKE_DEVICE void prepare(const GroupedArgs& args) {
    for (u32 e = threadIdx.x; e < min(args.order.experts, kRoom); e += blockDim.x)
      ends()[e] = args.order.ends[e];
    __syncthreads();
  }

  static CAKE_DEVICE Order order_of(const GroupedArgs& args) {
    Order order = args.order;
    if (order.experts <= kRoom) order.ends = ends();
    return order;
  }

 private:
  static constexpr u32 kSpareBytes = kTiling.spare_bytes() - TileQueue<kTiling>::kBytes;
  static constexpr u32 kRoom = min<u32>(kSpareBytes / sizeof(int), 1024);

  static CAKE_DEVICE int* ends() {
    __shared__ int all[kRoom];
    return all;
  }
};

// The experts share out M, one after another.
template <const Tiling& kTiling>
class RowScheduler : public SharedEnds<kTiling> {
  using Queue = TileQueue<kTiling>;

 public:
  static constexpr bool kHasShortTiles = true;

  CAKE_DEVICE explicit RowScheduler(const GroupedArgs& args)
      : args_(args), strips_(this->order_of(args)) {}

  static CAKE_DEVICE void init() { Queue::init(); }

  // For the producer's warps, in place of `has`.
  CAKE_DEVICE bool begin(u32 turn) const {
    const u32 tiles = strips_.total() * across();
    const bool has_tile = has(turn);
    if (threadIdx.x == 0) Queue::claim_next(turn, args_.counter, tiles);
    if (!has_tile) Queue::index_of(turn + 1);  // no store may be on its way to a CTA that has left
    return has_tile;
  }

  CAKE_DEVICE bool has(u32 turn) const {
    return Queue::index_of(turn) < strips_.total() * across();
  }
  CAKE_DEVICE u32 steps(u32) const { return ceil_div(args_.size.k, kBoxCols); }
  static CAKE_DEVICE int live_rows(const ExpertTile& tile) { return tile.end - tile.m; }

  CAKE_DEVICE ExpertTile tile(u32 turn) const {
    const u32 index = Queue::index_of(turn);
    const auto [expert, start, end, first_strip] = strips_.owner_of(index / across());
    const Tile tile =
        tile_in_bands<kTiling>(index - first_strip * across(), strips_.count(start, end), across());
    return {{start + tile.m, tile.n}, expert, start, end};
  }

 private:
  static constexpr int kTileN = kTiling.tile_n();

  CAKE_DEVICE u32 across() const { return ceil_div(args_.size.n, kTileN); }

  const GroupedArgs& args_;
  const Strips<kTiling.cluster * kTiling.tile_m()> strips_;
};

// The experts share out K, and each has a whole result. With no rows, that is one step of zeros.
template <const Tiling& kTiling>
class DepthScheduler : public SharedEnds<kTiling> {
 public:
  static constexpr bool kHasShortTiles = false;

  CAKE_DEVICE explicit DepthScheduler(const GroupedArgs& args) : args_(args) {}

  static CAKE_DEVICE void init() {}

  CAKE_DEVICE bool has(u32 turn) const {
    return index_of<kTiling>(turn) < args_.order.experts * down() * across();
  }

  CAKE_DEVICE u32 steps(u32 turn) const {
    const int rows = order().end_of(expert(turn)) - order().start_of(expert(turn));
    return __shfl_sync(~0u, ceil_div(max(rows, 1), kBoxCols), 0);
  }

  CAKE_DEVICE ExpertTile tile(u32 turn) const {
    const u32 e = expert(turn), index = index_of<kTiling>(turn) - e * down() * across();
    return {tile_in_bands<kTiling>(index, down(), across()), e, order().start_of(e),
            order().end_of(e)};
  }

 private:
  static constexpr int kClusterRows = kTiling.cluster * kTiling.tile_m(), kTileN = kTiling.tile_n();

  CAKE_DEVICE Order order() const { return this->order_of(args_); }
  CAKE_DEVICE u32 down() const { return ceil_div(args_.size.m, kClusterRows); }
  CAKE_DEVICE u32 across() const { return ceil_div(args_.size.n, kTileN); }
  CAKE_DEVICE u32 expert(u32 turn) const {
    return min(index_of<kTiling>(turn) / (down() * across()), args_.order.experts - 1);
  }

  const GroupedArgs& args_;
};

}  // namespace cake::gemm
