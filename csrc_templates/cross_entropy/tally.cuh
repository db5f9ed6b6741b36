// The first pass over a row, which finds its Stats.
#pragma once

#include "common/rows/exchange.cuh"
#include "cross_entropy/row.cuh"

namespace cake::cross_entropy {

// A round for the row's Stats, and one for centering them.
using Exchange = ClusterExchange<2>;

// One thread's running statistics, and then those of the kCtas CTAs that share the row. More
// than one must have opened the Exchange.
template <int kCtas = 1>
class Tally {
 public:
  CAKE_DEVICE explicit Tally(const Args& args) : transform_(args) {}

  CAKE_DEVICE void add(Values values) {
    float z[kRunCols];
#pragma unroll
    for (int i = 0; i < kRunCols; i += 2) {
      const FloatPair pair = transform_(values.pair(i / 2)).z;
      z[i] = pair.low, z[i + 1] = pair.high;
    }
    stats_.add<Math>(z);
    stats_.sum += sum_pairwise(z);
  }

  // The values in no run, and the target's.
  CAKE_DEVICE void add_the_rest(const Row& row, u32 target, u32 cols) {
    row.for_each_end([&](u32 col) {
      const float z = transform_(row.pair_from(col)).z.low, max = fmaxf(z, kLowest);
      stats_ = merge<Math>(stats_, {max, Math::exp(z - max), 0, z});
    });
    if (threadIdx.x == kThreads - 1 && target < cols)
      stats_.target_logit = transform_(row.pair_from(target)).z.low;
  }

  CAKE_DEVICE Stats total() const { return merge_threads(stats_, 0); }

  // Stores the row's total. Every thread must call this, while the row still holds its logits.
  CAKE_DEVICE void store(const Args& args, u32 index, const Row& row, Stats total) const {
    if (needs_centering(args, index, total)) {
      float distance = 0;
#pragma unroll(config::weighted ? 8 : 1)
      for (u32 col = Owner::thread(); col < args.cols; col += kCtas * kThreads) {
        const float z = transform_(row.pair_from(col)).z.low;
        distance += (total.max - z) / float(args.cols) * smoothing_weight(args, col);
      }
      __syncthreads();  // the last merge has been read
      total = total.centered(merge_threads({kLowest, 0, 0, distance}, 1).sum);
    }
    if (Owner::thread() == 0) args.stats[index] = total;
  }

 private:
  using Owner = Cluster<kCtas, kThreads>;

  static CAKE_DEVICE Stats merge_threads(Stats mine, u32 round) {
    const auto merge_lanes = [](auto lanes, Stats own) {
      own.reduce<Math>(lanes, own.target_logit, own.sum);
      return own;
    };
    __shared__ Stats per_warp[kThreads / kWarpSize];
    const Stats cta = row_reduce<Cta<kThreads>>(mine, {kLowest}, per_warp, merge_lanes);
    if constexpr (kCtas == 1) {
      return cta;
    } else {
      __shared__ Stats per_cta[2][kCtas];
      const float fields[] = {cta.max, cta.exp_sum, cta.target_logit, cta.sum};
      if (threadIdx.x < kCtas)
        Exchange::post(round, threadIdx.x, &per_cta[round][blockIdx.x % kCtas].max, fields);
      Exchange::collect(round, kCtas * sizeof(Stats) / sizeof(float));
      return merge_lanes(Lanes<kCtas>(), per_cta[round][threadIdx.x % kCtas]);
    }
  }

  const Transform<Math> transform_;
  Stats stats_{kLowest};
};

}  // namespace cake::cross_entropy
