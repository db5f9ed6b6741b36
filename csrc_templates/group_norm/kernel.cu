// GroupNorm and its gradient. A CTA keeps its tile in shared memory until its groups' sums are
// known, so the inputs are read once wherever the whole GPU has room for a slab.
#include "common/rows/partial_sums.cuh"
#include "group_norm/phases.cuh"

namespace cake::group_norm {

// The next part after `part` whose sums are missing, or else `own`.
CAKE_DEVICE u32 next_missing(const PartSums& sums, u32 parts, u32 part, u32 own) {
  do {
    part = part + 1 == parts ? 0 : part + 1;
  } while (__syncthreads_and(!sums.lacks(part)) && part != own);
  return part;
}

// It keeps memory busy while a slab waits for its sums.
template <bool kChannelsLast, bool kAligned>
CAKE_DEVICE void prefetch_a_later_tile(const TileArgs& args) {
  const u32 later = blockIdx.x + args.prefetch_ahead;
  if (!kAligned || args.prefetch_ahead == 0 || later >= gridDim.x) return;
  const Place place(args, args.tiling.parts.divide(later), args.tiling.parts.remainder(later));
  Tile<kChannelsLast, kAligned>(args, place).prefetch();
}

template <bool kChannelsLast, bool kAligned>
CAKE_DEVICE void run(const TileArgs& args) {
  // An exchange follows `group_norm_clear`, which has already waited for the inputs.
  if (args.stage != Stage::kExchange) wait_for_previous_kernel();
  // A second reading starts from the end, which is still in the L2.
  const u32 index = args.stage == Stage::kApply ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 slab = args.tiling.parts.divide(index), own = args.tiling.parts.remainder(index);

  // This loop normally runs once. But nothing promises that a slab's CTAs are resident together.
  // So one that has waited too long computes the missing sums itself, and then reloads its tile.
  for (u32 part = own;;) {
    const Phases<kChannelsLast, kAligned> phases(args, slab, part);
    const PartSums sums = phases.part_sums();
    if (args.stage == Stage::kExchange) sums.prefetch(part);
    phases.load();
    Sums total = args.stage == Stage::kApply ? sums.total() : phases.reduce();
    if (args.stage == Stage::kReduce) return sums.post(part, total);

    if (args.stage == Stage::kExchange) {
      wait_for_previous_kernel();
      sums.post(part, total);
      prefetch_a_later_tile<kChannelsLast, kAligned>(args);
      if (part == own) sums.wait_for_last(args.tiling.parts.value);
      if (!__syncthreads_and(part == own && sums.collect(total))) {
        part = next_missing(sums, args.tiling.parts.value, part, own);
        continue;
      }
    }
    return phases.write(total, own == 0);
  }
}

constexpr int kResident = kResidentThreads / kThreads;

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    group_norm_first(const TileArgs args) {
  run<false, true>(args);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    group_norm_last(const TileArgs args) {
  run<true, true>(args);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    group_norm_first_any(const TileArgs args) {
  run<false, false>(args);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    group_norm_last_any(const TileArgs args) {
  run<true, false>(args);
}

// A thread for each part of each group.
extern "C" __global__ void __launch_bounds__(kThreads) group_norm_clear(const TileArgs args) {
  wait_for_previous_kernel();
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
  const u32 parts = args.tiling.parts.value, group = index / parts;
  PartSums(args, {}, group, group < args.shape.samples * args.shape.groups).clear(index % parts);
}

// A warp for each group, between the two readings.
extern "C" __global__ void __launch_bounds__(kWarpSize) group_norm_merge(const TileArgs args) {
  wait_for_previous_kernel();
  const PartSums sums(args, GroupTeam{5}, blockIdx.x, true);
  Sums total;
  sums.collect(total);
  sums.post(0, total);
}

extern "C" __global__ void __launch_bounds__(kPartialSumThreads, 2)
    group_norm_vector_grads(const VectorGrads grads) {
  if constexpr (kBackward) {
    wait_for_previous_kernel();
    if (grads.are_fp32) return add_partial_sums<Dtype::kFp32>(grads.sums);
    add_partial_sums<kDtype>(grads.sums);
  }
}

}  // namespace cake::group_norm

template __global__ void cake::declare_block<cake::group_norm::kThreads, 0>();
