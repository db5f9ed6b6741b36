// RMSNorm and LayerNorm, with a team of threads or a cluster for each row.
#include "common/rows/partial_sums.cuh"
#include "rms_norm/backward.cuh"
#include "rms_norm/forward.cuh"
#include "rms_norm/tile.cuh"

namespace cake::rms_norm {

constexpr int kMaxThreads = config::row_threads, kCluster = config::cluster;
constexpr int kResident = max(config::resident_threads / kMaxThreads, 1);
constexpr int kTilesResident = max<int>(config::tile_resident / kTile.cta_threads(), 1);

// Neighbouring CTAs take the groups of the same rows.
template <class Kernel, int kCtas>
CAKE_DEVICE void run_groups(const Args& args) {
  const Place place{blockIdx.x / kCtas, gridDim.x / kCtas};
  wait_for_previous_kernel();
  if constexpr (kForm.is_grouped()) {
    const Place in_group{args.per_group.divide(place.index), args.per_group.divide(place.count)};
    const Args own = for_group(args, place.index - in_group.index * args.groups);
    Kernel(own, in_group).run();
  } else {
    Kernel(args, place).run();
  }
}

template <class Owner, Fit kFit, bool kNested>
CAKE_DEVICE void run(const Args& args) {
  using Kernel =
      If<config::backward, Backward<Owner, kFit, kNested>, Forward<Owner, kFit, kNested>>;
  run_groups<Kernel, Owner::kCtas>(args);
}

template <int kCtas>
CAKE_DEVICE void run_tile(const Args& args) {
  if constexpr (kTile.exists() && kCtas == kCluster)
    run_groups<TileForward<kTile.threads, kTile.rows, kCtas>, kCtas>(args);
}

extern "C" __global__ void __launch_bounds__(kTile.cta_threads(), kTilesResident)
    rms_norm_tile(const Args args) {
  run_tile<1>(args);
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, kResident)
    rms_norm_aligned(const Args args) {
  run<Team, Fit::kAligned, false>(args);
}

// A kernel of its own, so that evenly spaced rows pay nothing for the second stride.
extern "C" __global__ void __launch_bounds__(kMaxThreads, kResident)
    rms_norm_nested(const Args args) {
  run<Team, Fit::kAligned, true>(args);
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) rms_norm_any(const Args args) {
  run<Team, Fit::kAny, true>(args);
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __launch_bounds__(kMaxThreads, kResident) __cluster_dims__(kCluster)
    rms_norm_cluster(const Args args) {
  if constexpr (kCluster > 1) run<Cluster<kCluster>, Fit::kAligned, false>(args);
}

extern "C" __global__ void __launch_bounds__(kTile.cta_threads(), kTilesResident)
    __cluster_dims__(kCluster) rms_norm_cluster_tile(const Args args) {
  if constexpr (kCluster > 1) run_tile<kCluster>(args);
}
#else
static_assert(kCluster == 1, "a cluster needs sm_90 or later");
#endif

extern "C" __global__ void __launch_bounds__(kPartialSumThreads, 2)
    rms_norm_weight_grad(const PartialSums sums) {
  if constexpr (config::backward && kForm.vectors() > 0) {
    wait_for_previous_kernel();
    add_partial_sums<kWeightDtype>(sums);
  }
}

}  // namespace cake::rms_norm

template __global__ void cake::declare_block<cake::rms_norm::kMaxThreads, 0>();
