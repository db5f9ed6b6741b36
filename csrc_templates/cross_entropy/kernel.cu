// Cross-entropy and its gradient. No value is widened in memory, and an ignored row is not read.
#include "cross_entropy/finish.cuh"
#include "cross_entropy/tally.cuh"
#include "cross_entropy/wide.cuh"
#include "cross_entropy/writer.cuh"

namespace cake::cross_entropy {

// A CTA for each row.
CAKE_DEVICE void stats(const Args& args) {
  const u32 index = blockIdx.x;
  const Row row(args, index);
  Tally tally(args);
  prefetch_a_later_target(args, index);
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
    row.for_each_end([&](u32 col) { row.write(col, row.value(col) * factor); });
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

constexpr bool kWide = kStage == Stage::kFused && config::wide;

// The binding launches this one where it can, and otherwise the one above.
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __launch_bounds__(kLaunched, kResident)
    __cluster_dims__(kWide ? config::cluster : kCluster) cross_entropy_cluster(const Args args) {
  wait_for_previous_kernel();
  if constexpr (kCluster > 1) finish<true>(args);
  if constexpr (kWide) fused_wide<config::cluster>(args);
}
#else
static_assert(kCluster == 1 && !kWide, "a cluster needs sm_90 or later");
#endif

}  // namespace cake::cross_entropy

template __global__ void cake::declare_block<cake::cross_entropy::kLaunched, 0>();
