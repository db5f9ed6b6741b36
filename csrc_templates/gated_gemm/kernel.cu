// A gated MLP's product and its activation, or their gradients. Each CTA stays for many tiles: one
// thread produces stages, and two warpgroups consume them.
#include "gated_gemm/epilogue.cuh"
#include "gated_gemm/pipeline.cuh"

namespace cake::gated_gemm {

// The CTAs of a cluster share out the weights' boxes, and each sends its own to all.
CAKE_DEVICE void produce(const Args& args) {
  const Schedule schedule(args.of);
  Ring ring;
  for (u32 turn = 0; schedule.has(turn); ++turn) {
    const Tile tile = schedule.tile(turn);
    for (u32 k = 0; k < args.of.depth; k += kBoxCols, ring.advance()) {
      const ptx::Barrier& filled = ring.acquire();
      ptx::tma_load<1>(ring.stage().x, args.x_map, tile.token, k, filled);
      for (u32 box = Schedule::rank(); box < kCols / kWeightBoxRows; box += kCluster) {
        void* const to = ring.stage().weights[box];
        if (config::backward) {
          ptx::tma_load<kCluster>(to, args.weight_map[0], k, tile.feature + box * kBoxCols, filled);
        } else {
          ptx::tma_load<kCluster>(to, args.weight_map[box], tile.feature, k, filled);
        }
      }
    }
  }
}

class Consumer {
 public:
  CAKE_DEVICE Consumer(const Args& args, u32 index)
      : args_(args), schedule_(args.of), index_(index) {}

  CAKE_DEVICE void run() {
    if (kTakesTurns && index_ == 1) ring_.advance(schedule_.steps());
    for (u32 turn = kTakesTurns ? index_ : 0; schedule_.has(turn);
         turn += kTakesTurns ? kConsumers : 1) {
      const Tile tile = schedule_.tile(turn);
      if (kTakesTurns && turn > 0) ptx::named_barrier_sync(1 + index_, kConsumers * kWarpgroup);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) epilogue(tile, i).prefetch();
      multiply(kTakesTurns && schedule_.has(turn + 1));
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) epilogue(tile, i).run(sums_[i]);
      if (kTakesTurns) ring_.advance(schedule_.steps());
    }
  }

 private:
  static constexpr bool kTakesTurns = config::take_turns;
  static constexpr int kBlockTokens = 64, kBlocks = config::consumer_tokens / kBlockTokens;

  // One stage's products run while the next one's are started.
  CAKE_DEVICE void multiply(bool passes_turn) {
    Ring previous = ring_;
#pragma unroll 1
    for (u32 step = 0; step < schedule_.steps(); ++step, previous = ring_, ring_.advance()) {
      ring_.wait();
      start_products(ring_.stage(), step > 0);
      if (step + 1 == schedule_.steps() && passes_turn)
        ptx::named_barrier_arrive(2 - index_, kConsumers * kWarpgroup);
      ptx::wgmma_wait<1>();
      if (step > 0) previous.release();
    }
    ptx::wgmma_wait<0>();
    previous.release();
#pragma unroll
    for (int i = 0; i < kBlocks * kCols / 2; ++i)
      ptx::fence_operand(sums_[i / (kCols / 2)][i % (kCols / 2)]);
  }

  CAKE_DEVICE void start_products(const Stage& stage, bool add) {
    const u64 x = ptx::make_smem_desc(stage.x[first_row()]);
    const u64 weights =
        ptx::make_smem_desc(stage.weights, config::backward ? sizeof stage.weights[0] : 16);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBoxCols; k += 16) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        // A description counts in 16 bytes.
        const int x_offset = (i * kBlockTokens * kBoxCols + k) / 8;
        const int weight_offset = (config::backward ? k * kBoxCols : k) / 8;
        ptx::wgmma<kDtype, config::backward>(sums_[i], x + x_offset, weights + weight_offset,
                                             add || k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  CAKE_DEVICE u32 first_row() const { return kTakesTurns ? 0 : index_ * config::consumer_tokens; }

  CAKE_DEVICE Epilogue epilogue(Tile tile, int block) const {
    const u32 warp = threadIdx.x % kWarpgroup / kWarpSize;
    return {args_, tile.token + first_row() + block * kBlockTokens + 16 * warp, tile.feature};
  }

  const Args& args_;
  const Schedule schedule_;
  const u32 index_;
  Ring ring_;
  // A tile's first wgmma overwrites these. Left undefined, they make CUDA 12's ptxas serialize
  // every wgmma (C7515).
  Sums sums_[kBlocks]{};
};

constexpr BlockShape kBlock = kTiling.block();

extern "C" __global__ void __cluster_dims__(kCluster) __launch_bounds__(kBlock.threads, 1)
    gated_gemm_kernel(const __grid_constant__ Args args) {
  if (threadIdx.x == 0) Ring::start();
  ptx::cluster_sync();
  // The shuffle tells the compiler that a warp agrees, which keeps descriptions in uniform
  // registers.
  const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    ptx::setmaxnreg_dec<24>();
    if (threadIdx.x == 0) produce(args);
  } else {
    ptx::setmaxnreg_inc<240>();
    Consumer(args, warpgroup - 1).run();
  }
  ptx::cluster_sync();  // the others may still arrive at this CTA's barriers
}

}  // namespace cake::gated_gemm

template __global__ void
cake::declare_block<cake::gated_gemm::kBlock.threads, cake::gated_gemm::kBlock.shared_bytes>();
