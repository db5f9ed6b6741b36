// Routing, with a warp for each token.
#include "common/gpu_math.cuh"
#include "common/rows/reduce.cuh"
#include "moe_route/token.h"

namespace cake::moe_route {

struct Warp {
  // What the lanes write in it, they all see afterwards.
  template <class Body>
  static CAKE_DEVICE void for_each(u32 count, Body body) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += kWarpSize) body(i);
    __syncwarp();
  }

  template <class Term>
  static CAKE_DEVICE float sum(u32 count, Term term) {
    float own = 0;
    for_each(count, [&](u32 i) { own += term(i); });
    return Lanes<>::sum(own);
  }

  template <class Key>
  static CAKE_DEVICE u32 max(u32 count, Key key) {
    u32 own = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += kWarpSize) own = cake::max(own, key(i));
    return __reduce_max_sync(~0u, own);
  }

  // The indices of the `wanted` largest keys, in order, and of equal ones the first. It spoils
  // `keys`. A choice waits for the one before it, so up to 256 keys are kept in registers.
  static CAKE_DEVICE void choose(u32 count, u32* keys, u32 wanted, u32* chosen) {
    constexpr int kHeld = 8;
    u32 held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = own_index(i) < count ? keys[own_index(i)] : 0;
#pragma unroll 1
    for (u32 k = 0; k < wanted; ++k) {
      u32 best = 0, index = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (held[i] > best) best = held[i], index = own_index(i);
      }
#pragma unroll 1
      for (u32 i = own_index(kHeld); i < count; i += kWarpSize) {
        if (keys[i] > best) best = keys[i], index = i;
      }
      const u32 first =
          __reduce_min_sync(~0u, best == __reduce_max_sync(~0u, best) ? index : count);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held[i] = first == own_index(i) ? 0 : held[i];
      if (first % kWarpSize == threadIdx.x) chosen[k] = first, keys[first] = 0;
    }
    __syncwarp();
  }

  static CAKE_DEVICE u32 own_index(int step) { return step * kWarpSize + threadIdx.x; }
};

extern "C" __global__ void __launch_bounds__(config::warps* kWarpSize)
    moe_route_kernel(const Args args) {
  extern __shared__ u32 scratch[];
  wait_for_previous_kernel();
  const u32 index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= args.tokens) return;
  const Token<Warp, GpuMath<kDtype>> token(args, index,
                                           scratch + threadIdx.y * args.scratch_words());
  config::backward ? token.differentiate() : token.route();
}

}  // namespace cake::moe_route

template __global__ void cake::declare_block<config::warps * cake::kWarpSize, 0>();
