// A persistent, warp-specialized GEMM for sm_90a. One thread loads stages by TMA, and two
// warpgroups multiply them with wgmma and hand the accumulators to a family's epilogue.
//
// Each warp makes an `Epilogue(args, row, col)` for each 16 rows that it has of a tile. It calls
// `prefetch()` before the main loop, and `run(accumulators)` after it: see fragment.cuh.
#pragma once

#include "common/gemm/pipeline.cuh"
#include "common/gemm/scheduler.cuh"

namespace cake::gemm {

template <const Tiling& kTiling, Dtype kDtype, class Epilogue,
          class Scheduler = TileScheduler<kTiling>>
class HopperGemm {
  static_assert(kDtype != Dtype::kFp32, "the kernel takes 16-bit values only");

 public:
  // All of a kernel. `args` is __grid_constant__, and has `operands` and `shape()`.
  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    if (threadIdx.x == 0) Stages::init((kPingPong ? 1 : kConsumers) * kWarpgroup / kWarpSize);
    ptx::cluster_sync();
    wait_for_previous_kernel();
    // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
    if (warpgroup == 0) {
      ptx::setmaxnreg_dec<24>();
      if (threadIdx.x == 0) produce(args.operands, Scheduler(args.shape()));
    } else {
      ptx::setmaxnreg_inc<240>();
      consume(args, Scheduler(args.shape()), warpgroup - 1);
    }
    ptx::cluster_sync();  // the others may still arrive at this CTA's barriers
  }

 private:
  static constexpr bool kPingPong = kTiling.ping_pong,
                        kTransposed = kTiling.b_layout == BLayout::kKN;
  static constexpr int kCols = kTiling.cols, kCluster = kTiling.cluster;
  static constexpr int kBoxRows = kTiling.b_box_rows(), kBoxes = kCols / kBoxRows;
  static constexpr int kMmaRows = 64, kMmas = kTiling.consumer_rows / kMmaRows;

  struct Stage {
    u16 a[kTiling.tile_m()][kBoxCols];
    u16 b[kBoxes][kBoxRows][kBoxCols];
  };
  using Stages = Pipeline<Stage, kTiling.stages, kCluster>;
  using Accumulators = float[kMmas][kCols / 2];

  // The CTAs of a cluster share out B's boxes, and each multicasts its own.
  static CAKE_DEVICE void produce(const Operands& operands, const Scheduler& scheduler) {
    Stages pipeline;
    for (u32 turn = 0; scheduler.has(turn); ++turn) {
      const Tile tile = scheduler.tile(turn);
      for (u32 k = 0; k < scheduler.k(); k += kBoxCols, pipeline.advance()) {
        const ptx::Mbarrier& full = pipeline.acquire();
        ptx::tma_load<1>(pipeline.stage().a, operands.a, tile.m, k, full);
        for (u32 box = blockIdx.x % kCluster; box < kBoxes; box += kCluster) {
          void* const to = pipeline.stage().b[box];
          if constexpr (kTransposed) {
            ptx::tma_load<kCluster>(to, operands.b[0], k, tile.n + box * kBoxCols, full);
          } else if constexpr (kTiling.b_layout == BLayout::kPairNK) {
            ptx::tma_load<kCluster>(to, operands.b[box], tile.n, k, full);
          } else {
            ptx::tma_load<kCluster>(to, operands.b[0], tile.n + box * kBoxRows, k, full);
          }
        }
      }
    }
  }

  // In ping-pong, a consumer waits at the named barrier 1 + `consumer` for its turn to multiply.
  template <class Args>
  static CAKE_DEVICE void consume(const Args& args, const Scheduler& scheduler, u32 consumer) {
    const u32 steps = ceil_div(scheduler.k(), kBoxCols);
    const auto epilogue = [&](Tile tile, int mma) {
      const u32 warp = threadIdx.x % kWarpgroup / kWarpSize;
      return Epilogue(args, tile.m + first_row(consumer) + mma * kMmaRows + 16 * warp, tile.n);
    };
    Stages pipeline;
    // A tile's first wgmma overwrites these. Left undefined, they make CUDA 12's ptxas serialize
    // every wgmma (C7515).
    Accumulators accumulators{};
    if (kPingPong && consumer == 1) pipeline.advance(steps);
    for (u32 turn = kPingPong ? consumer : 0; scheduler.has(turn);
         turn += kPingPong ? kConsumers : 1) {
      const Tile tile = scheduler.tile(turn);
      if (kPingPong && turn > 0) ptx::named_barrier_sync(1 + consumer, kConsumers * kWarpgroup);
#pragma unroll
      for (int i = 0; i < kMmas; ++i) epilogue(tile, i).prefetch();
      main_loop(pipeline, steps, consumer, kPingPong && scheduler.has(turn + 1), accumulators);
#pragma unroll
      for (int i = 0; i < kMmas; ++i) epilogue(tile, i).run(accumulators[i]);
      if (kPingPong) pipeline.advance(steps);
    }
  }

  // One stage's wgmmas run while the next one's are issued.
  static CAKE_DEVICE void main_loop(Stages& pipeline, u32 steps, u32 consumer, bool passes_turn,
                                    Accumulators& accumulators) {
    Stages previous = pipeline;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, previous = pipeline, pipeline.advance()) {
      pipeline.wait();
      multiply(pipeline.stage(), first_row(consumer), step > 0, accumulators);
      if (step + 1 == steps && passes_turn)
        ptx::named_barrier_arrive(2 - consumer, kConsumers * kWarpgroup);
      ptx::wgmma_wait<1>();
      if (step > 0) previous.release();
    }
    ptx::wgmma_wait<0>();
    previous.release();
#pragma unroll
    for (int i = 0; i < kMmas * kCols / 2; ++i)
      ptx::fence_operand(accumulators[i / (kCols / 2)][i % (kCols / 2)]);
  }

  static CAKE_DEVICE void multiply(const Stage& stage, u32 row, bool add,
                                   Accumulators& accumulators) {
    const u64 a = ptx::make_smem_desc(stage.a[row]);
    const u64 b = ptx::make_smem_desc(stage.b, kTransposed ? sizeof stage.b[0] : 16);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBoxCols; k += 16) {
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        // A descriptor counts in 16 bytes.
        const int a_offset = (i * kMmaRows * kBoxCols + k) / 8;
        const int b_offset = (kTransposed ? k * kBoxCols : k) / 8;
        ptx::wgmma<kDtype, kTransposed>(accumulators[i], a + a_offset, b + b_offset, add || k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  static CAKE_DEVICE u32 first_row(u32 consumer) {
    return kPingPong ? 0 : consumer * kTiling.consumer_rows;
  }
};

}  // namespace cake::gemm
