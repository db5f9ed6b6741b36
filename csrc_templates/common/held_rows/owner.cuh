// The threads that hold a row, and the reductions across them.
#pragma once

#include "common/held_rows/chunk.cuh"
#include "common/rows/exchange.cuh"
#include "common/rows/reduce.cuh"

namespace cake::held {

// A Team or, with kMayCluster, a Team in each CTA of the cluster that was launched. Teams share a
// CTA only if each is within a warp.
template <class Spec, bool kMayCluster>
class Owner {
 public:
  using Args = typename Spec::Args;

  explicit CAKE_DEVICE Owner(const Args& args)
      : args_(args), log2_ctas_(kClusters ? args.log2_ctas : 0) {
    if constexpr (kClusters) {
      if (ctas() > 1) Exchange::open();
    }
  }

  // A team beyond the last row has no columns. It is given the last row's index.
  CAKE_DEVICE u32 index() const { return min(row(), args_.rows - 1); }
  CAKE_DEVICE bool is_leader() const { return thread() == 0 && row() < args_.rows; }

  // Rounds alternate between two sets of slots. Each has a barrier, so no warp falls two behind.
  template <class T, class Across>
  CAKE_DEVICE T reduce(T own, T identity, Across across) {
    const u32 round = round_++;
    own = row_reduce<Team>(own, identity, slots<T>(round).of_warps, across);
    if constexpr (kClusters) {
      if (ctas() == 1) return own;
      constexpr int kFloats = sizeof(T) / sizeof(float);
      T* const of_ctas = slots<T>(round).of_ctas;
      if (round == 0) Exchange::wait_until_open();
      if (threadIdx.x < ctas()) {
        float values[kFloats], *const slot = reinterpret_cast<float*>(of_ctas + cta());
        memcpy(values, &own, sizeof own);
#pragma unroll
        for (int i = 0; i < kFloats; ++i) Exchange::post(round, threadIdx.x, slot + i, {values[i]});
      }
      Exchange::collect(round, ctas() * kFloats);
      const u32 lane = threadIdx.x % kMaxCtas;
      own = across(Lanes<kMaxCtas>(), lane < ctas() ? of_ctas[lane] : identity);
    }
    return own;
  }

  template <int N>
  CAKE_DEVICE Sums<N> sum(Sums<N> own) {
    return reduce(own, Sums<N>{}, [](auto lanes, Sums<N> each) {
#pragma unroll
      for (float& term : each.terms) lanes.reduce(Plus(), term);
      return each;
    });
  }

  static CAKE_DEVICE bool any(bool condition) { return __any_sync(~0u, condition); }

 protected:
  static constexpr int kChunkCols = Inputs<Spec>::kCols;
  using Out = typename Inputs<Spec>::First;

  CAKE_DEVICE u32 row() const { return (blockIdx.x >> log2_ctas_) * blockDim.y + threadIdx.y; }
  CAKE_DEVICE int threads() const { return Team::threads() << log2_ctas_; }
  CAKE_DEVICE int thread() const { return cta() * Team::threads() + Team::thread(); }
  CAKE_DEVICE int visible_cols() const {
    return row() < args_.rows ? args_.visible_cols(row()) : 0;
  }
  CAKE_DEVICE auto load_policy() const {
    return ptx::evict_first_if(row() >= args_.first_evicted_row);
  }

  // Where this row's column lies, among `rows` whose chunks are like the last argument.
  template <class Chunk>
  CAKE_DEVICE auto* at(const StridedRows& rows, int col, const Chunk&) const {
    return rows.at<typename Chunk::Element, false>(row(), col);
  }

  // Each CTA asks the L2 for its share of a later row, so that memory stays busy while it computes.
  CAKE_DEVICE void prefetch_later_row() const {
    const u32 later = row() + args_.rows_ahead;
    if (args_.rows_ahead == 0 || threadIdx.x > 0 || later >= args_.rows) return;
    const u32 cols = args_.visible_cols(later);
    Inputs<Spec>().for_each([&](int i, auto chunk) {
      using Element = typename decltype(chunk)::Element;
      const int units = cols / (kChunkBytes / sizeof(Element)) - 1;  // whole at any alignment
      const int share = (units + int(ctas()) - 1) >> log2_ctas_, first = cta() * share;
      if (units <= 0 || first >= units) return;
      const u64 start =
          u64(args_.inputs[i].template at<Element, false>(later, 0)) / kChunkBytes + 1;
      ptx::prefetch_to_l2(reinterpret_cast<void*>((start + first) * kChunkBytes),
                          min(share, units - first) * kChunkBytes,
                          ptx::evict_first_if(later >= args_.first_evicted_row));
    });
  }

  const Args& args_;

 private:
  static constexpr bool kClusters = kMayCluster && __CUDA_ARCH__ >= 900;
  using Exchange = ClusterExchange<2>;

  template <class T>
  struct Slots {
    T of_warps[kWarpSize], of_ctas[kClusters ? kMaxCtas : 1];
  };

  template <class T>
  static CAKE_DEVICE Slots<T>& slots(u32 round) {
    __shared__ Slots<T> both[2];
    return both[round % 2];
  }

  CAKE_DEVICE u32 ctas() const { return 1 << log2_ctas_; }
  CAKE_DEVICE u32 cta() const { return blockIdx.x & (ctas() - 1); }

  const u32 log2_ctas_;
  u32 round_ = 0;
};

}  // namespace cake::held
