// The GEMMs of a model's last layer, over the rows that count.
#include "common/gemm/box_store.cuh"
#include "common/gemm/hopper.cuh"
#include "config.h"
#include "head_gemm/softmax_epilogue.cuh"

namespace cake::head_gemm {

constexpr Stage kStage = stage_named(config::stage);
constexpr Dtype kDtype = dtype_named(config::dtype);

CAKE_INLINE constexpr gemm::Tiling tiling() {
  gemm::Tiling tiling{{},
                      config::ping_pong,
                      config::consumer_rows,
                      config::tile_cols,
                      config::stages,
                      config::cluster,
                      config::band};
  tiling.store_boxes = config::store_boxes;
  return with_layouts(kStage, tiling);
}
constexpr gemm::Tiling kTiling = tiling();

// The call as `HopperGemm` sees it, cut to the rows that count.
struct Counted {
  const gemm::Operands& operands;
  const Args& args;
  gemm::Shape size;

  CAKE_DEVICE explicit Counted(const Args& args)
      : operands(args.operands), args(args), size(args.size) {
    const u32 rows = max(int(ptx::uniform(u32(*args.counted))), args.first) - args.first;
    if constexpr (kStage != Stage::kWeightGrad) {
      size.m = min(size.m, rows);
    } else {
      // The gradient of a row that does not count is zero, so one of those gives an empty sum.
      size.k = min(size.k, max(rows, 1u));
      if (rows == 0 && args.adds) size.m = 0;
    }
  }

  CAKE_DEVICE gemm::Shape shape() const { return size; }
};

class StoreLogits : gemm::BoxStore<kTiling, kDtype> {
 public:
  CAKE_DEVICE StoreLogits(const Counted& call, gemm::Tile tile)
      : BoxStore(tile, call.size.m, call.size.n), args_(call.args) {}

  CAKE_DEVICE void prefetch() const {}
  CAKE_DEVICE void run(const float* sums) const {
    store_all(args_.operands.out, args_.out, sums, {args_.bias});
  }

 private:
  const Args& args_;
};

class StoreGradient : gemm::Fragment<kDtype> {
 public:
  CAKE_DEVICE StoreGradient(const Counted& call, gemm::Tile tile)
      : Fragment(tile, call.size.m, call.size.n), args_(call.args) {}

  CAKE_DEVICE void prefetch() const {}
  CAKE_DEVICE void run(const float* sums) const {
    if (kStage == Stage::kHiddenGrad || args_.sums) {
      store_in_fp32(sums);
    } else {
      store_scaled(sums, *args_.factor);
    }
  }

 private:
  static constexpr int kGroups = kTiling.cols / 32;

  // A row's four lanes fill a sector. Each element has one writer, so the sum has one order.
  CAKE_DEVICE void store_in_fp32(const float* sums) const {
    const bool adds = kStage == Stage::kHiddenGrad || args_.adds;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      bool exists = row(r) < rows_;
      u64 place = row(r);
      if (kStage == Stage::kHiddenGrad && exists)
        place = args_.tokens[place], exists = place < args_.token_count;
      float* const to = args_.sums + (place * cols_ + col_ + 2 * quarter());
      const int cols_left = exists ? cols_ - col_ : 0;
#pragma unroll
      for (int left = 0; left < kTiling.cols; left += 8) {
        const float2 pair{sums[left / 2 + 2 * r], sums[left / 2 + 2 * r + 1]};
        float2* const two = reinterpret_cast<float2*>(to + left);
        if (left < cols_left && adds) atomicAdd(two, pair);
        if (left < cols_left && !adds) *two = pair;
      }
    }
  }

  CAKE_DEVICE void store_scaled(const float* sums, float factor) const {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      float scaled[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) scaled[i] = sums[16 * g + i] * factor;
      const Group group = rounded(scaled, 0);
#pragma unroll
      for (int r = 0; r < 2; ++r) store(args_.out, 2 * g + r, transposed(group.row[r]));
    }
  }

  const Args& args_;
};

using Epilogue = If<kStage == Stage::kLogits, StoreLogits,
                    If<kStage == Stage::kPartials,
                       SoftmaxEpilogue<kDtype, config::capped, config::all_extras>, StoreGradient>>;
constexpr BlockShape kBlock = kTiling.block();

extern "C" __global__ void __cluster_dims__(config::cluster) __launch_bounds__(kBlock.threads, 1)
    head_gemm_kernel(const __grid_constant__ Args args) {
  wait_for_previous_kernel();
  gemm::HopperGemm<kTiling, kDtype, Epilogue>::run(Counted(args));
}

}  // namespace cake::head_gemm

template __global__ void
cake::declare_block<cake::head_gemm::kBlock.threads, cake::head_gemm::kBlock.shared_bytes>();
