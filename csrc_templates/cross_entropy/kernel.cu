// Cross-entropy and its gradient. No value is widened in memory, and an ignored row is not read.
#include "cross_entropy/finish.cuh"
#include "cross_entropy/row.cuh"

namespace cake::cross_entropy {

// One thread's running statistics, and then the CTA's.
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

  CAKE_DEVICE Stats total() const { return merge_threads(stats_); }

  // Stores the CTA's total. Every thread must call this, while the row still holds its logits.
  CAKE_DEVICE void store(const Args& args, u32 index, const Row& row, Stats total) const {
    if (needs_centering(args, index, total)) {
      float distance = 0;
#pragma unroll(config::weighted ? 8 : 1)
      for (u32 col = threadIdx.x; col < args.cols; col += kThreads) {
        const float z = transform_(row.pair_from(col)).z.low;
        distance += (total.max - z) / float(args.cols) * smoothing_weight(args, col);
      }
      __syncthreads();  // the last merge has been read
      total = total.centered(merge_threads({kLowest, 0, 0, distance}).sum);
    }
    if (threadIdx.x == 0) args.stats[index] = total;
  }

 private:
  static CAKE_DEVICE Stats merge_threads(Stats mine) {
    __shared__ Stats per_warp[kThreads / kWarpSize];
    return row_reduce<Cta<kThreads>>(mine, {kLowest}, per_warp, [](auto lanes, Stats own) {
      own.reduce<Math>(lanes, own.target_logit, own.sum);
      return own;
    });
  }

  const Transform<Math> transform_;
  Stats stats_{kLowest};
};

class GradientWriter {
 public:
  CAKE_DEVICE GradientWriter(const Row& row, Gradient<Math> gradient, u32 target)
      : row_(row), gradient_(gradient), target_(target) {}

  CAKE_DEVICE void operator()(u32 run, Values values) const {
    const u32 col = row_.first_col(run);
    row_.write_run(run, target_ - col < kRunCols ? of<true>(values, col) : of<false>(values, col));
  }

  CAKE_DEVICE void write_ends() const {
    row_.for_each_end([&](u32 col) {
      row_.write(col, gradient_(row_.pair_from(col), gradient_.offset(col, col == target_)).low);
    });
  }

 private:
  template <bool kHasTarget>
  CAKE_DEVICE Values of(Values values, u32 col) const {
    const u32 place = target_ - col;
#pragma unroll
    for (int i = 0; i < kRunCols / 2; ++i) {
      const FloatPair offsets{gradient_.offset(col + 2 * i, kHasTarget && place == 2 * i),
                              gradient_.offset(col + 2 * i + 1, kHasTarget && place == 2 * i + 1)};
      values.set_pair(i, gradient_(values.pair(i), offsets));
    }
    return values;
  }

  const Row& row_;
  const Gradient<Math> gradient_;
  const u32 target_;
};

CAKE_DEVICE void write_zeros(const Row& row, u32 first, u32 end) {
  if (first == 0) row.for_each_end([&](u32 col) { row.write(col, 0); });
  for (u32 run = first + threadIdx.x; run < end; run += kThreads) row.write_run(run, {});
}

// A CTA for each row.
CAKE_DEVICE void stats(const Args& args) {
  const u32 index = blockIdx.x;
  const Row row(args, index);
  Tally tally(args);
  // A row's loads wait for its target, so that should not have to come from memory.
  if (constexpr u32 kAhead = 2048; threadIdx.x == 0 && index + kAhead < args.rows)
    ptx::prefetch_to_l2(args.target + index + kAhead);
  if (!args.is_ignored(index)) {
    for (u32 first = 0; first < row.runs(); first += kBatch) {
      row.load(first).for_each([&](u32, Values values) { tally.add(values); });
    }
    tally.add_the_rest(row, target_col(args, index), args.cols);
  }
  tally.store(args, index, row, tally.total());
  if (threadIdx.x == 0 && args.shards && index == 0) args.shard(0) = {args.vocab_start, args.cols};
}

// A CTA for each batch of each row, from the last, which `stats` left in the L2.
CAKE_DEVICE void grad(const Args& args) {
  constexpr u64 kEvictedBytes = 48 << 20;  // these leave the L2 to the gradient
  const u32 batches = max(ceil_div(args.cols / kRunCols, kBatch), 1u),
            cta = gridDim.x - 1 - blockIdx.x;
  const u32 index = cta / batches, first = cta % batches * kBatch;
  const Row row(args, index);
  if (args.is_ignored(index)) return write_zeros(row, first, min(first + kBatch, row.runs()));
  const bool near_end = u64(index) * args.cols * sizeof(Element) < kEvictedBytes;
  const Row::Batch batch = row.load(first, ptx::evict_first_if(near_end));
  const GradientWriter writer(row, {args, index, args.softmax[index], *args.totals},
                              target_col(args, index));
  batch.for_each(writer);
  if (first == 0) writer.write_ends();
}

// A CTA for each row, whose start waits in shared memory. A thread takes back what it put there.
CAKE_DEVICE void fused(const Args& args) {
  extern __shared__ Values kept[];
  const u32 index = blockIdx.x, target = target_col(args, index);
  const Row row(args, index);
  if (args.is_ignored(index)) {
    if (threadIdx.x == 0) args.stats[index] = {kLowest};
    return write_zeros(row, 0, row.runs());
  }
  const u32 kept_runs = min(args.kept_runs, row.runs());
  Tally tally(args);
  for (u32 first = 0; first < row.runs(); first += kBatch) {
    const auto add_and_keep = [&](u32 run, Values values) {
      tally.add(values);
      if (run < kept_runs) kept[run] = values;
    };
    row.load(first, ptx::evict_first_if(min(first + kBatch, row.runs()) <= kept_runs))
        .for_each(add_and_keep);
  }
  tally.add_the_rest(row, target, args.cols);
  const Stats total = tally.total();
  tally.store(args, index, row, total);

  const GradientWriter writer(row, gradient_from<Math>(args, index, total), target);
  for (u32 first = kept_runs; first < row.runs(); first += kBatch) row.load(first).for_each(writer);
#pragma unroll 2
  for (u32 run = threadIdx.x; run < kept_runs; run += kThreads) writer(run, kept[run]);
  writer.write_ends();
}

// A few CTAs share the rows, so that there is little to start when there is nothing to do.
CAKE_DEVICE void rescale(const Args& args) {
  if (args.upstream_stride == 0 && *args.upstream == 1) return;
  for (u32 index = blockIdx.x; index < args.rows; index += gridDim.x) {
    const float factor = upstream_of(args, index);
    if (factor == 1 || args.is_ignored(index)) continue;
    const Row row(args, index);
    for (u32 first = 0; first < row.runs(); first += kBatch) {
      row.load(first).for_each([&](u32 run, Values values) {
#pragma unroll
        for (int i = 0; i < kRunCols / 2; ++i) values.set_pair(i, values.pair(i) * factor);
        row.write_run(run, values);
      });
    }
    row.for_each_end([&](u32 col) { row.write(col, row.logit(col) * factor); });
  }
}

constexpr int kLaunched = kStage == Stage::kFinish ? kFinishThreads : kThreads;
constexpr int kResident = max(config::resident_threads / kLaunched, 1);

extern "C" __global__ void __launch_bounds__(kLaunched, kResident)
    cross_entropy_kernel(const Args args) {
  wait_for_previous_kernel();
  if constexpr (kStage == Stage::kStats) stats(args);
  if constexpr (kStage == Stage::kFinish) finish<false>(args);
  if constexpr (kStage == Stage::kGrad) grad(args);
  if constexpr (kStage == Stage::kFused) fused(args);
  if constexpr (kStage == Stage::kRescale) rescale(args);
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __launch_bounds__(kFinishThreads) __cluster_dims__(kCluster)
    cross_entropy_cluster(const Args args) {
  if constexpr (kCluster > 1) {
    wait_for_previous_kernel();
    finish<true>(args);
  }
}
#else
static_assert(kCluster == 1, "a cluster needs sm_90 or later");
#endif

}  // namespace cake::cross_entropy

template __global__ void cake::declare_block<cake::cross_entropy::kLaunched, 0>();
