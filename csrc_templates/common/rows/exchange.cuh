// How the CTAs of a cluster hand each other values, such as a row's partial sums. Unlike
// `cluster_sync`, it does not wait for the loads and stores of global memory that are in flight.
#pragma once

#include "common/ptx_hopper.cuh"

namespace cake {

// In each round, threads post values into every CTA's shared memory, and all then collect them.
// Round r uses barrier r % kBarriers, and must have slots of its own among that many rounds. To go
// beyond kBarriers rounds, every warp must post in each: no warp can then fall two behind.
template <int kBarriers>
class ClusterExchange {
 public:
  // All threads call `open`, and then `wait_until_open` before the first round.
  static CAKE_DEVICE void open() {
    if (threadIdx.x < kBarriers) barrier(threadIdx.x).init(1);
    ptx::cluster_arrive_relaxed();
  }
  static CAKE_DEVICE void wait_until_open() { ptx::cluster_wait(); }

  template <int N>
  static CAKE_DEVICE void post(u32 round, u32 cta, float* slot, const float (&values)[N]) {
    ptx::Words<N> words;
#pragma unroll
    for (int i = 0; i < N; ++i) words.word[i] = bits_of(values[i]);
    ptx::st_async(cta, slot, words, barrier(round));
  }

  // `count` is how many values the whole cluster posts to this CTA.
  static CAKE_DEVICE void collect(u32 round, u32 count) {
    if (threadIdx.x == 0) barrier(round).arrive_expect_tx(count * sizeof(float));
    barrier(round).wait(round / kBarriers % 2);
  }

 private:
  static CAKE_DEVICE ptx::Mbarrier& barrier(u32 round) {
    __shared__ ptx::Mbarrier barriers[kBarriers];
    return barriers[round % kBarriers];
  }
};

}  // namespace cake
