// The threads that hold a row together, and the reduction across them. Its order depends on their
// number alone: neighbouring lanes pairwise, then the warps pairwise, then the CTAs pairwise.
#pragma once

#include "common/ptx_hopper.cuh"

namespace cake {

struct Plus {
  template <class T>
  CAKE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// kWidth neighbouring lanes or, with kInTeam, those of them that are in one Team. The whole warp
// must call these, and each lane gets the result of its group.
template <int kWidth = kWarpSize, bool kInTeam = false>
struct Lanes {
  // Several values at once hide each other's latency.
  template <class Combine, class... T>
  static CAKE_DEVICE void reduce(Combine combine, T&... values) {
#pragma unroll
    for (int distance = 1; distance < kWidth; distance *= 2) (step(combine, values, distance), ...);
  }

  template <class T>
  static CAKE_DEVICE T sum(T value) {
    reduce(Plus(), value);
    return value;
  }

 private:
  template <class Combine, class T>
  static CAKE_DEVICE void step(Combine combine, T& value, int distance) {
    const T other = __shfl_xor_sync(~0u, value, distance);
    if (!kInTeam || distance < blockDim.x) value = combine(value, other);
  }
};

// The sum over this lane of a warp and those before it.
CAKE_DEVICE u32 inclusive_sum(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < kWarpSize; distance *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

// The threads of one threadIdx.y: a power of two of a warp's lanes, or whole warps.
struct Team {
  static constexpr int kCtas = 1;
  using Warp = Lanes<kWarpSize, true>;

  static CAKE_DEVICE u32 threads() { return blockDim.x; }  // in each CTA
  static CAKE_DEVICE u32 thread() { return threadIdx.x; }
  static CAKE_DEVICE bool is_within_warp() { return blockDim.x <= kWarpSize; }
  static CAKE_DEVICE u32 first_slot() { return threadIdx.y * (blockDim.x / kWarpSize); }
};

// CTAs of whole warps along x: kThreads threads, or with 0 as many as were launched. More than one
// CTA needs sm_90, and that `__cluster_dims__`.
template <int kClusterSize, int kThreads = 0>
struct Cluster {
  static constexpr int kCtas = kClusterSize;
  using Warp = Lanes<>;

  static CAKE_DEVICE u32 threads() { return kThreads ? kThreads : blockDim.x; }
  static CAKE_DEVICE u32 thread() { return blockIdx.x % kCtas * threads() + threadIdx.x; }
  static CAKE_DEVICE bool is_within_warp() { return false; }
  static CAKE_DEVICE u32 first_slot() { return 0; }
};

template <int kThreads = 0>
using Cta = Cluster<1, kThreads>;

// Gives the reduction of a row to every thread of its Owner: a Team, a Cta or a Cluster. All of the
// CTA must call this. `reduce(lanes, value)` reduces across some Lanes. `slots` is shared memory
// for a value from each warp of the CTA, and in a cluster one more. It is free after the next
// barrier.
template <class Owner, class T, class Reduce>
CAKE_DEVICE T row_reduce(T value, T identity, T* slots, Reduce reduce) {
  const typename Owner::Warp warp{};
  value = reduce(warp, value);
  if (Owner::is_within_warp()) return value;

  const u32 warps = Owner::threads() / kWarpSize, lane = threadIdx.x % kWarpSize;
  slots += Owner::first_slot();
  if (lane == 0) slots[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = reduce(warp, lane < warps ? slots[lane] : identity);

  if constexpr (Owner::kCtas > 1) {
    T* const total = slots + warps;
    if (threadIdx.x == 0) *total = value;
    ptx::cluster_sync();
    value = reduce(warp, lane < Owner::kCtas ? *ptx::map_shared_rank(lane, total) : identity);
    ptx::cluster_sync();  // no CTA may leave while another reads its memory
  }
  return value;
}

}  // namespace cake
