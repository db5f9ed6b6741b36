// Log-probabilities and their gradient. No value is widened in memory, and an ignored row is not
// read.
#include "common/rows/runs.cuh"
#include "log_probs/formulas.h"

namespace cake::log_probs {

constexpr int kThreads = kStage == Stage::kFinish ? kFinishThreads : config::threads;
constexpr int kLoads = config::loads;

using Row = RowRuns<kDtype, kThreads, kLoads>;
using Values = Row::Values;
constexpr u32 kRunCols = Row::kRunCols, kBatchRuns = Row::kBatchRuns;
// More logits at once would make fewer merges, but spill.
constexpr int kRunsAtOnce = min<int>(kLoads, 16 / kRunCols);

// One thread's partial of a row, and then the CTA's.
class Tally {
 public:
  CAKE_DEVICE Tally(const Args& args, u32 row)
      : transform_(args.transform),
        first_class_(args.first_class),
        target_(target_class(args.target[row])) {}

  // kRuns runs, of which the first starts at `col`, and each is kThreads runs after the last.
  template <int kRuns>
  CAKE_DEVICE void add_runs(const Values* runs, u32 col) {
    float logits[kRuns * kRunCols];
#pragma unroll
    for (int i = 0; i < kRuns * kRunCols; i += 2) {
      const FloatPair pair = runs[i / kRunCols].pair(i % kRunCols / 2);
      logits[i] = pair.low, logits[i + 1] = pair.high;
    }
    const auto class_of = [first = first_class_ + col](u32 i) {
      return first + i / kRunCols * (kThreads * kRunCols) + i % kRunCols;
    };
    merge(token_partial<kDtype, kCapped, kAllExtras>(logits, class_of, target_, transform_));
  }

  CAKE_DEVICE void add_one(float logit, u32 col) {
    const float padded[] = {logit, 0};
    const auto class_of = [first = first_class_ + col](u32 i) { return first + i; };
    merge(token_partial<kDtype, kCapped, kAllExtras, true>(padded, class_of, target_, transform_,
                                                           class_of(1)));
  }

  CAKE_DEVICE TokenPartial across_cta() const {
    __shared__ TokenPartial per_warp[kThreads / kWarpSize];
    return row_reduce<Cta<kThreads>>(
        own_, TokenPartial::empty(), per_warp,
        [&](auto lanes, TokenPartial own) { return own.reduced<kAllExtras>(lanes, transform_); });
  }

 private:
  CAKE_DEVICE void merge(TokenPartial other) { own_ = own_.merged<kAllExtras>(other, transform_); }

  const LogitTransform transform_;
  const u32 first_class_, target_;
  TokenPartial own_ = TokenPartial::empty();
};

// A CTA for each row.
CAKE_DEVICE void stats(const Args& args) {
  const u32 index = blockIdx.x;
  // A row's loads wait for its target, so that should not have to come from memory.
  if (constexpr u32 kAhead = 2048; threadIdx.x == 0 && index + kAhead < args.rows)
    ptx::prefetch_to_l2(args.target + index + kAhead);
  if (args.is_ignored(index)) return;

  const Row row(row_of(args.logits, index), nullptr, args.cols);
  Tally tally(args, index);
  u32 first = 0;
#pragma unroll 1
  for (; first + kBatchRuns <= row.runs(); first += kBatchRuns) {
    const Row::Batch batch = row.load(first);
#pragma unroll
    for (int i = 0; i < kLoads; i += kRunsAtOnce)
      tally.add_runs<kRunsAtOnce>(batch.values + i, row.first_col(batch.run(i)));
  }
  row.load(first).for_each(
      [&](u32 run, Values values) { tally.add_runs<1>(&values, row.first_col(run)); });
  row.for_each_end([&](u32 col) { tally.add_one(row.value(col), col); });

  const TokenPartial total = tally.across_cta();
  if (threadIdx.x == 0) args.partials[index] = total;
}

// Every `step`th part of a row, from `first` on.
CAKE_DEVICE TokenPartial merge_parts(const Args& args, u32 row, u32 first, u32 step) {
  constexpr int kAtOnce = 4;
  TokenPartial total = TokenPartial::empty();
#pragma unroll 1
  for (; first < args.parts; first += kAtOnce * step) {
    TokenPartial parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      parts[i] = args.partial(min(first + i * step, args.parts - 1), row);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = first + i * step < args.parts;
      total = total.merged<true>(exists ? parts[i] : TokenPartial::empty(), args.transform);
    }
  }
  return total;
}

// Rows lie along x, so that loads coalesce. The threads along y, a power of two, share out a row's
// parts, and then halve their number until one has the whole row.
CAKE_DEVICE void finish(const Args& args) {
  __shared__ TokenPartial handed_over[kFinishThreads];
  const u32 row = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 slot = threadIdx.y * blockDim.x + threadIdx.x;
  TokenPartial own = TokenPartial::empty();
  if (row < args.rows && !args.is_ignored(row))
    own = merge_parts(args, row, threadIdx.y, blockDim.y);

#pragma unroll 1
  for (u32 half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) handed_over[slot] = own;
    __syncthreads();
    if (threadIdx.y < half)
      own = own.merged<true>(handed_over[slot + half * blockDim.x], args.transform);
  }
  if (threadIdx.y == 0 && row < args.rows) finish_row(args, row, own);
}

CAKE_DEVICE void write_zeros(const Row& row, u32 first) {
  if (first == 0) row.for_each_end([&](u32 col) { row.write(col, 0); });
  Row::Batch{first, row.runs()}.for_each([&](u32 run, Values zeros) { row.write_run(run, zeros); });
}

// A CTA for each batch of each row, from the last, which `stats` or a GEMM left in the L2.
CAKE_DEVICE void grad(const Args& args) {
  const u32 batches = max(ceil_div(args.cols / kRunCols, kBatchRuns), 1u);
  const u32 cta = gridDim.x - 1 - blockIdx.x;
  const u32 index = cta / batches, first = cta % batches * kBatchRuns;
  const Row row(row_of(args.logits, index), row_of(args.grad, index), args.cols);
  const u32 target = target_col(args, index);
  if (args.is_ignored(index)) return write_zeros(row, first);

  const Row::Batch batch = row.load(first);
  const Gradient<kCapped> gradient = gradient_of(args, index);
  // `to_target` is the number of columns from the first of the two.
  const auto of_pair = [&](FloatPair logits, u32 to_target) {
    const FloatPair y = args.transform.y<kDtype, kCapped>(logits);
    const FloatPair of_rivals{gradient.of_rival(y.low), gradient.of_rival(y.high)};
    return FloatPair{to_target == 0 ? gradient.of_target() : of_rivals.low,
                     to_target == 1 ? gradient.of_target() : of_rivals.high};
  };
  batch.for_each([&](u32 run, Values values) {
    const u32 to_target = target - row.first_col(run);
#pragma unroll
    for (int i = 0; i < kRunCols / 2; ++i)
      values.set_pair(i, of_pair(values.pair(i), to_target - 2 * i));
    row.write_run(run, values);
  });
  if (first == 0)
    row.for_each_end([&](u32 col) { row.write(col, of_pair(row.value(col), target - col).low); });
}

constexpr int kResident = max(config::resident_threads / kThreads, 1);

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    log_probs_kernel(const Args args) {
  wait_for_previous_kernel();
  if constexpr (kStage == Stage::kStats) stats(args);
  if constexpr (kStage == Stage::kFinish) finish(args);
  if constexpr (kStage == Stage::kGrad) grad(args);
}

}  // namespace cake::log_probs

template __global__ void cake::declare_block<cake::log_probs::kThreads, 0>();
