// The threads that hold a row, and the reductions across them.
#pragma once

#include "common/rows/exchange.cuh"
#include "common/rows/reduce.cuh"
#include "softmax/chunk.cuh"

namespace cake::softmax {

// A Team or, with kMayCluster, a Team in each CTA of the cluster that was launched. Teams share a
// CTA only if each is within a warp. A reduction gives every thread the same bits.
template <bool kMayCluster>
class Owner {
 public:
  explicit CAKE_DEVICE Owner(const Args& args) : log2_ctas_(kClusters ? args.log2_ctas : 0) {
    if constexpr (kClusters) {
      if (ctas() > 1) Exchange::open();
    }
  }

  CAKE_DEVICE u32 row() const { return (blockIdx.x >> log2_ctas_) * blockDim.y + threadIdx.y; }
  CAKE_DEVICE u32 ctas() const { return 1 << log2_ctas_; }
  CAKE_DEVICE u32 cta() const { return blockIdx.x & (ctas() - 1); }
  CAKE_DEVICE int threads() const { return Team::threads() << log2_ctas_; }
  CAKE_DEVICE int thread() const { return cta() * Team::threads() + Team::thread(); }

  CAKE_DEVICE float max(float own) {
    const auto combine = [](float a, float b) { return larger(a, b); };
    return reduce(Sums<1>{own}, Sums<1>{-infinity()}, combine).terms[0];
  }

  template <int N>
  CAKE_DEVICE Sums<N> sum(Sums<N> own) {
    return reduce(own, Sums<N>{}, Plus());
  }

  static CAKE_DEVICE bool any(bool condition) { return __any_sync(~0u, condition); }

 protected:
  // Each CTA asks the L2 for its share of a later row, so that memory stays busy while it computes.
  CAKE_DEVICE void prefetch_later_row(const Args& args) const {
    const u32 later = row() + args.rows_ahead;
    if (args.rows_ahead == 0 || threadIdx.x > 0 || later >= args.rows) return;
    const int chunks = args.visible_cols(later) / kChunkCols - 1;  // whole at any alignment
    const int share = (chunks + int(ctas()) - 1) >> log2_ctas_, first = cta() * share;
    if (chunks <= 0 || first >= chunks) return;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const Element* const start = args.inputs[i].at<Element, false>(later, first * kChunkCols);
      ptx::prefetch_to_l2(start + kChunkCols - misalignment(start),
                          min(share, chunks - first) * kChunkBytes,
                          ptx::evict_first_if(later >= args.first_evicted_row));
    }
  }

 private:
  static constexpr bool kClusters = kMayCluster && __CUDA_ARCH__ >= 900;
  using Exchange = ClusterExchange<2>;

  // Rounds alternate between two sets of slots. Each has a barrier, so no warp falls two behind.
  template <int N, class Combine>
  CAKE_DEVICE Sums<N> reduce(Sums<N> own, Sums<N> identity, Combine combine) {
    const auto across = [=](auto lanes, Sums<N> each) {
#pragma unroll
      for (float& term : each.terms) lanes.reduce(combine, term);
      return each;
    };
    const u32 round = round_++;
    __shared__ Sums<N> of_warps[2][kWarpSize];
    own = row_reduce<Team>(own, identity, of_warps[round % 2], across);

    if constexpr (kClusters) {
      if (ctas() == 1) return own;
      __shared__ Sums<N> of_ctas[2][kMaxCtas];
      Sums<N>* const slots = of_ctas[round % 2];
      if (round == 0) Exchange::wait_until_open();
      if (threadIdx.x < ctas()) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          Exchange::post(round, threadIdx.x, slots[cta()].terms + i, {own.terms[i]});
      }
      Exchange::collect(round, ctas() * N);
      const u32 lane = threadIdx.x % kMaxCtas;
      own = across(Lanes<kMaxCtas>(), lane < ctas() ? slots[lane] : identity);
    }
    return own;
  }

  const u32 log2_ctas_;
  u32 round_ = 0;
};

}  // namespace cake::softmax
