// How the grouped GEMMs load their stages. TMA brings B, and A too if its rows are sorted. It
// cannot gather, so the tokens' rows come by `cp_async`, from all threads of the warpgroup.
#pragma once

#include "common/gemm/grouped_schedulers.cuh"
#include "common/gemm/producers.cuh"

namespace cake::gemm {

// A thread's part in a gather: the same 16 bytes of every 16th row of some boxes.
struct Gather {
  static constexpr int kRowsApart = kWarpgroup / 8;

  static CAKE_DEVICE u32 row(int i) { return threadIdx.x / 8 + i * kRowsApart; }

  // Row i of this thread, from the 64 columns of the token that start at `left`.
  static CAKE_DEVICE void copy(const GroupedArgs& args, void* boxes, int i, u32 token, u32 left,
                               u32 cols) {
    const u32 chunk = threadIdx.x % 8, swizzled = chunk ^ row(0) % 8, col = left + 8 * chunk;
    const u16* const from = args.mlp.x.data + col + u64(token) * u32(args.mlp.x.stride);
    ptx::cp_async(ptx::shared_address(boxes) + row(i) * kBoxBytes + 16 * swizzled, from,
                  token < args.order.tokens && col < cols);
  }
};

template <const Tiling& kTiling>
struct SortedProducer {
  using Scheduler = RowScheduler<kTiling>;
  static constexpr int kRegisters = 40, kCopyingThreads = ScaleCopier<kTiling>::kThreads;

  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    if (ptx::uniform(threadIdx.x) >= max(kCopyingThreads, 1)) return;
    const Scheduler scheduler(args);
    Pipeline<kTiling> pipeline;
    for (u32 turn = 0; scheduler.begin(turn); ++turn) {
      const ExpertTile tile = scheduler.tile(turn);
      load_tile(pipeline, args, tile, tile.expert);
    }
  }
};

// A's rows are tokens, so a tile's steps all gather the same ones.
template <const Tiling& kTiling>
struct GatheringProducer {
  using Scheduler = RowScheduler<kTiling>;
  static constexpr int kOwnRows = kTiling.tile_m() / Gather::kRowsApart;
  static constexpr int kRegisters = kOwnRows > 8 || kTiling.block_scaled ? 56 : 40,
                       kCopyingThreads = kWarpgroup;

  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    const Scheduler scheduler(args);
    const bool is_first_warp = ptx::uniform(threadIdx.x) == 0;
    Pipeline<kTiling> pipeline;
    for (u32 turn = 0; scheduler.begin(turn); ++turn) {
      const ExpertTile tile = scheduler.tile(turn);
      u32 tokens[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        tokens[i] = args.order.token_of(tile.m + Gather::row(i), tile.end);
      ScaleCopier<kTiling> scales(args, tile, tile.expert, [&](u32 row) {
        return min(args.order.token_of(row, tile.end), args.order.tokens - 1);
      });
#pragma unroll 1
      for (u32 k = 0; k < args.size.k; k += kBoxCols, pipeline.advance()) {
        pipeline.acquire();
        if (is_first_warp && ptx::elect_one()) {
          pipeline.full().arrive_expect_tx(sizeof pipeline.stage().b);
          load_b(pipeline, args.operands, tile.expert, tile.n, k);
        }
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i)
          Gather::copy(args, pipeline.stage().a, i, tokens[i], k, args.size.k);
        scales.copy(pipeline);
        pipeline.full().arrive_after_cp_async();
      }
    }
  }
};

// The sum goes over tokens, so each step gathers others. The first step is the short one: both
// operands are zero above the expert's first row.
template <const Tiling& kTiling>
class DepthProducer {
 public:
  using Scheduler = DepthScheduler<kTiling>;
  static constexpr int kRegisters = 56, kCopyingThreads = kWarpgroup;

  static CAKE_DEVICE void run(const GroupedArgs& args) {
    const Scheduler scheduler(args);
    Pipeline<kTiling> pipeline;
    for (u32 turn = 0; scheduler.has(turn); ++turn) {
      const ExpertTile tile = scheduler.tile(turn);
      const int end = tile.end;
      int top = end - scheduler.steps(turn) * kBoxCols;
      for (Batch next = look_up(args.order, tile, top); top < end;) {
        Batch tokens = next;
        next = look_up(args.order, tile, top + kBatchSteps * kBoxCols);
#pragma unroll
        for (u32& slot : tokens.of) slot = args.order.per_token.divide(min(slot, args.order.rows));
#pragma unroll 1
        for (int step = 0; step < kBatchSteps && top < end; ++step, top += kBoxCols) {
          load(args, pipeline, tile, top, tokens, step);
          pipeline.advance();
        }
      }
    }
  }

 private:
  static constexpr int kOwnRows = kBoxCols / Gather::kRowsApart;
  static constexpr int kBoxes = kTiling.tile_m() / kBoxCols;

  // A look-up returns only after the gathers before it, so they go in batches, and a batch ahead.
  // Each of the 8 lanes that copy a row holds its token for one of 8 steps.
  static constexpr int kBatchSteps = 8;
  struct Batch {
    u32 of[kOwnRows];
  };

  static CAKE_DEVICE Batch look_up(const Order& order, const ExpertTile& tile, int top) {
    Batch slots;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = top + threadIdx.x % kBatchSteps * kBoxCols + Gather::row(i);
      slots.of[i] = row >= int(tile.start) && row < int(tile.end) ? order.slots[row] : order.rows;
    }
    return slots;
  }

  static CAKE_DEVICE void load(const GroupedArgs& args, const Pipeline<kTiling>& pipeline,
                               const ExpertTile& tile, int top, const Batch& tokens, int step) {
    pipeline.acquire();
    if (threadIdx.x == 0) {
      const int start = tile.start;
      pipeline.full().arrive_expect_tx(sizeof pipeline.stage().b);
      load_b(pipeline, args.operands, max(top, start), tile.n, min(top - start, 0));
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const u32 token = __shfl_sync(~0u, tokens.of[i], step, kBatchSteps);
#pragma unroll
      for (int left = 0; left < kBoxes * kBoxCols; left += kBoxCols)
        Gather::copy(args, pipeline.stage().a[left], i, token, tile.m + left, args.size.m);
    }
    pipeline.full().arrive_after_cp_async();
  }
};

}  // namespace cake::gemm
