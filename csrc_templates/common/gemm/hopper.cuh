// A persistent, warp-specialized GEMM for sm_90a. One warpgroup loads stages, and two multiply them
// with wgmma and hand the accumulators to a family's epilogue.
//
// Each warp makes an `Epilogue(args, tile)` for each 16 rows that it has, with `tile.m` at the
// first. It calls `prefetch()` before the main loop, and `run(accumulators)` after it: see
// fragment.cuh.
#pragma once

#include "common/gemm/producers.cuh"

namespace cake::gemm {

template <const Tiling& kTiling, Dtype kDtype, class Epilogue,
          class Producer = DenseProducer<kTiling>>
class HopperGemm {
  static_assert(kDtype != Dtype::kFp32, "the kernel takes 16-bit values only");

 public:
  // All of a kernel. `args` is __grid_constant__, and has `operands` and `shape()`.
  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    constexpr int kConsumerRegisters = (kRegistersOfThree - Producer::kRegisters) / kConsumers;
    if (threadIdx.x == 0) Stages::init(Producer::kCopyingThreads), Scheduler::init();
    ptx::cluster_sync();
    wait_for_previous_kernel();
    Scheduler::prepare(args);
    // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
    if (warpgroup == 0) {
      ptx::setmaxnreg_dec<Producer::kRegisters>();
      Producer::run(args);
    } else {
      ptx::setmaxnreg_inc<kConsumerRegisters>();
      consume(args, warpgroup - 1);
    }
    ptx::cluster_sync();  // the others may still arrive at this CTA's barriers
  }

 private:
  static constexpr int kRegistersOfThree = 504;  // threads, one from each warpgroup
  static constexpr bool kPingPong = kTiling.ping_pong;
  static constexpr bool kTransposedA = kTiling.transposed_a, kTransposedB = kTiling.transposed_b();
  static constexpr int kCols = kTiling.cols, kMmas = kTiling.consumer_rows / kMmaRows;

  using Scheduler = typename Producer::Scheduler;
  using Stages = Pipeline<kTiling>;
  using Accumulators = float[kMmas][kCols / 2];

  // In ping-pong, a consumer waits at the named barrier 1 + `consumer` for its turn to multiply.
  template <class Args>
  static CAKE_DEVICE void consume(const Args& args, u32 consumer) {
    const Scheduler scheduler(args);
    const auto epilogue = [&](auto tile, int mma) {
      tile.m += first_row(consumer) + mma * kMmaRows + threadIdx.x % kWarpgroup / kWarpSize * 16;
      return Epilogue(args, tile);
    };
    Stages pipeline;
    if (kPingPong && consumer == 1) pipeline.advance(scheduler.steps(0));
    for (u32 turn = kPingPong ? consumer : 0; scheduler.has(turn);
         turn += kPingPong ? kConsumers : 1) {
      const auto tile = scheduler.tile(turn);
      const u32 steps = scheduler.steps(turn), mmas = live_mmas(tile, consumer);
      const bool passes_turn = kPingPong && scheduler.has(turn + 1);
      Accumulators accumulators{};
      fence(accumulators);  // so that they are zeroed while it is the other's turn
      Epilogue epilogues[] = {epilogue(tile, 0), epilogue(tile, kMmas - 1)};
      if (kPingPong && turn > 0) ptx::named_barrier_sync(1 + consumer, kConsumers * kWarpgroup);
#pragma unroll
      for (int i = 0; i < kMmas; ++i) epilogues[i].prefetch();
      if (mmas == kMmas) {
        main_loop<kMmas>(pipeline, steps, consumer, passes_turn, accumulators);
      } else if (kMmas > 1 && mmas == 1) {
        main_loop<1>(pipeline, steps, consumer, passes_turn, accumulators);
      } else {
        main_loop<0>(pipeline, steps, consumer, passes_turn, accumulators);
      }
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        if (i < mmas) epilogues[i].run(accumulators[i]);
      }
      if (kPingPong) pipeline.advance(scheduler.steps(turn + 1));
    }
  }

  // A group's last tile is half empty on average, so 64 rows with no token are not multiplied.
  template <class AnyTile>
  static CAKE_DEVICE u32 live_mmas(const AnyTile& tile, u32 consumer) {
    if constexpr (Scheduler::kHasShortTiles) {
      const int rows = Scheduler::live_rows(tile) - int(first_row(consumer));
      return __shfl_sync(~0u, min(ceil_div(max(rows, 0), kMmaRows), kMmas), 0);
    } else {
      return kMmas;
    }
  }

  // One stage's wgmmas run while the next one's are issued.
  template <int kLiveMmas>
  static CAKE_DEVICE void main_loop(Stages& pipeline, u32 steps, u32 consumer, bool passes_turn,
                                    Accumulators& accumulators) {
    Stages previous = pipeline;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, previous = pipeline, pipeline.advance()) {
      pipeline.wait();
      multiply<kLiveMmas>(pipeline.stage(), first_row(consumer), accumulators);
      if (step + 1 == steps && passes_turn)
        ptx::named_barrier_arrive(2 - consumer, kConsumers * kWarpgroup);
      ptx::wgmma_wait<1>();
      if (step > 0) previous.release();
    }
    ptx::wgmma_wait<0>();
    previous.release();
    fence(accumulators);
  }

  static CAKE_DEVICE void fence(Accumulators& accumulators) {
#pragma unroll
    for (int i = 0; i < kMmas * kCols / 2; ++i)
      ptx::fence_operand(accumulators[i / (kCols / 2)][i % (kCols / 2)]);
  }

  template <int kLiveMmas>
  static CAKE_DEVICE void multiply(const Stage<kTiling>& stage, u32 row,
                                   Accumulators& accumulators) {
    const u64 a = ptx::make_smem_desc(stage.a[row]);
    const u64 b = ptx::make_smem_desc(stage.b, kTransposedB ? sizeof stage.b[0] : 16);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBoxCols; k += 16) {
#pragma unroll
      for (int i = 0; i < kLiveMmas; ++i) {
        // A descriptor counts in 16 bytes.
        const int a_offset = (i * kMmaRows * kBoxCols + (kTransposedA ? k * kBoxCols : k)) / 8;
        const int b_offset = (kTransposedB ? k * kBoxCols : k) / 8;
        ptx::wgmma<kDtype, kTransposedA, kTransposedB>(accumulators[i], a + a_offset, b + b_offset);
      }
    }
    ptx::wgmma_commit();
  }

  static CAKE_DEVICE u32 first_row(u32 consumer) {
    return kPingPong ? 0 : consumer * kTiling.consumer_rows;
  }
};

}  // namespace cake::gemm
