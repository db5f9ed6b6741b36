// A gated activation or its gradients, quantized or not, in one pass over memory.
#include "gated_act/row_cta.cuh"
#include "gated_act/tile_cta.cuh"

namespace cake::gated_act {

constexpr bool kByRow = kFormat.scope == Scope::kRow;
constexpr BlockShape kLaunch = kByRow ? kWalk.largest_block() : kBlockShape;

template <Fit kFit>
CAKE_DEVICE void run(const Args& args) {
  if constexpr (!kByRow) {
    wait_for_previous_kernel();
    TileCta<kFit>(args).run();
  } else if constexpr (kFit != Fit::kWhole) {
    wait_for_previous_kernel();
    RowCta<kFit>(args).run();
  }
}

extern "C" __global__ void __launch_bounds__(kLaunch.threads) gated_act_whole(const Args args) {
  run<Fit::kWhole>(args);
}

extern "C" __global__ void __launch_bounds__(kLaunch.threads) gated_act_aligned(const Args args) {
  run<Fit::kAligned>(args);
}

extern "C" __global__ void __launch_bounds__(kLaunch.threads) gated_act_any(const Args args) {
  run<Fit::kAny>(args);
}

// Completes the gradients of the rows' weights. Each round takes five levels off the tree, in
// place.
extern "C" __global__ void gated_act_sum_rows(const Args args) {
  if constexpr (kForm.sums_rows()) {
    wait_for_previous_kernel();
    const u32 row = blockIdx.x * kRowsPerSumCta + threadIdx.x / kWarpSize;
    const u32 lane = threadIdx.x % kWarpSize;
    if (row >= args.matrices(kForm) * args.rows) return;
    float* const sums = args.workspace + u64(row) * args.sums_per_row();
    for (u32 count = args.sums_per_row(); count > 1; count = ceil_div(count, kWarpSize)) {
      for (u32 first = 0; first < count; first += kWarpSize) {
        const float sum = Lanes<>::sum(first + lane < count ? sums[first + lane] : 0);
        if (lane == 0) sums[first / kWarpSize] = sum;
      }
      __syncwarp();
    }
    if (lane == 0) args.row_weights_grad[row] = (args.cols ? sums[0] : 0) + 0.0f;  // never -0
  }
}

}  // namespace cake::gated_act

template __global__ void
cake::declare_block<cake::gated_act::kLaunch.threads, cake::gated_act::kLaunch.shared_bytes>();
