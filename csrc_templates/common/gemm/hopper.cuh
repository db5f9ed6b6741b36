// A persistent, warp-specialized GEMM for sm_90a. One warpgroup loads stages, and two multiply them
// with wgmma and hand the accumulators to a family's epilogue.
//
// Each warp makes an `Epilogue(args, tile)` for each 16 rows that it has, with `tile.m` at the
// first. It calls `prefetch()` before the main loop, and `run(accumulators)` after it: see
// fragment.cuh.
#pragma once

#include "common/gemm/main_loops.cuh"
#include "common/gemm/producers.cuh"

namespace cake::gemm {

template <const Tiling& kTiling, Dtype kDtype, class Epilogue,
          class Producer = DenseProducer<kTiling>>
class HopperGemm {
  static_assert(kDtype != Dtype::kFp32, "the results are 16-bit values");

 public:
  // All of a kernel. `args` is __grid_constant__, and has `operands` and `shape()`.
  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    constexpr int kConsumerRegisters = (kRegistersOfThree - Producer::kRegisters) / kConsumers;
    if (threadIdx.x == 0) Stages::init(Producer::kCopyingThreads), Scheduler::init();
    ptx::cluster_sync();
    wait_for_previous_kernel();
    Scheduler::prepare(args);
    const u32 warpgroup = ptx::uniform(threadIdx.x / kWarpgroup);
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
  static constexpr int kMmas = kTiling.consumer_rows / kMmaRows;

  using Scheduler = typename Producer::Scheduler;
  using Stages = Pipeline<kTiling>;
  using MainLoop = If<kTiling.block_scaled, BlockScaledLoop<kTiling>, PlainLoop<kTiling, kDtype>>;

  // In ping-pong, a consumer waits at the named barrier 1 + `consumer` for its turn to multiply.
  template <class Args>
  static CAKE_DEVICE void consume(const Args& args, u32 consumer) {
    const Scheduler scheduler(args);
    const auto epilogue = [&](auto tile, int mma) {
      tile.m +=
          first_row(consumer) + mma * kMmaRows + threadIdx.x % kWarpgroup / kWarpSize * kWarpRows;
      return Epilogue(args, tile);
    };
    Stages pipeline;
    if (kPingPong && consumer == 1) pipeline.advance(scheduler.steps(0));
    for (u32 turn = kPingPong ? consumer : 0; scheduler.has(turn);
         turn += kPingPong ? kConsumers : 1) {
      const auto tile = scheduler.tile(turn);
      const u32 steps = scheduler.steps(turn), mmas = live_mmas(tile, consumer);
      const bool passes_turn = kPingPong && scheduler.has(turn + 1);
      Accumulators<kTiling> accumulators{};
      fence(accumulators);  // so that they are zeroed while it is the other's turn
      Epilogue epilogues[] = {epilogue(tile, 0), epilogue(tile, kMmas - 1)};
      if (kPingPong && turn > 0) ptx::named_barrier_sync(1 + consumer, kConsumers * kWarpgroup);
#pragma unroll
      for (int i = 0; i < kMmas; ++i) epilogues[i].prefetch();
      const auto pass_turn = [&] {
        if (passes_turn) ptx::named_barrier_arrive(2 - consumer, kConsumers * kWarpgroup);
      };
      const u32 row = first_row(consumer);
      if (mmas == kMmas) {
        MainLoop::template run<kMmas>(pipeline, steps, row, pass_turn, accumulators);
      } else if (kMmas > 1 && mmas == 1) {
        MainLoop::template run<1>(pipeline, steps, row, pass_turn, accumulators);
      } else {
        MainLoop::template run<0>(pipeline, steps, row, pass_turn, accumulators);
      }
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        if (i < mmas) epilogues[i].run(accumulators[i]);
      }
      if (kPingPong) pipeline.advance(scheduler.steps(turn + 1));
    }
    if (kTiling.store_boxes > 0) ptx::bulk_wait_read<0>();
  }

  // A group's last tile is half empty on average, so 64 rows with no token are not multiplied.
  template <class AnyTile>
  static CAKE_DEVICE u32 live_mmas(const AnyTile& tile, u32 consumer) {
    if constexpr (Scheduler::kHasShortTiles) {
      const int rows = Scheduler::live_rows(tile) - int(first_row(consumer));
      return ptx::uniform(min(ceil_div(max(rows, 0), kMmaRows), kMmas));
    } else {
      return kMmas;
    }
  }

  static CAKE_DEVICE u32 first_row(u32 consumer) {
    return kPingPong ? 0 : consumer * kTiling.consumer_rows;
  }
};

}  // namespace cake::gemm
