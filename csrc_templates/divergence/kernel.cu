// The divergences and their gradient. No value is widened in memory, and a masked row is not read.
#include "divergence/owner.cuh"

namespace cake::divergence {

CAKE_DEVICE Pair max_of(Pair a, Pair b) {
  return {fmaxf(a.student, b.student), fmaxf(a.teacher, b.teacher)};
}

// Calls `body(scores)` for each of this thread's columns in a batch.
template <class Body>
CAKE_DEVICE void for_each_column(const Args& args, Span span, u32 index, const Batch& batch,
                                 Body body) {
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (span.run(index, i) < span.end) batch.for_each_column(args, i, body);
  }
}

// These give a thread's own part. A batch is summed by itself first, since a long chain of
// additions would drop the smallest terms.
CAKE_DEVICE Moments first_pass(const Args& args, const Rows& rows, Span span, KeptBatch* kept) {
  Moments moments = Moments::of_nothing();
  if (span.has_ends) {
    rows.for_each_end([&](u32, float student, float teacher) {
      const Pair y = scores_of(args, student, teacher);
      moments.max = max_of(moments.max, y);
      moments.add(args, y);
    });
  }
  for (u32 index = 0; index < span.batches(); ++index) {
    const bool is_kept = has_second_pass(kKind) && index < args.kept_batches;
    const Batch batch = rows.load(span, index, ptx::evict_first_if(is_kept));
    if (is_kept) kept[index].put(batch);
    Moments part{moments.max};
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      batch.for_each_column(args, i, [&](Pair y) { part.max = max_of(part.max, y); });
    for_each_column(args, span, index, batch, [&](Pair y) { part.add(args, y); });
    moments = moments.below(args, part.max);
    moments.add(part);
  }
  return moments;
}

// From the end, so that what was not kept is read again before the L2 lets it go.
CAKE_DEVICE Terms second_pass(const Args& args, const Rows& rows, Span span, const KeptBatch* kept,
                              Pair max, Pair norm) {
  Terms terms{};
  for (u32 index = span.batches(); index-- > 0;) {
    const Batch batch = index < args.kept_batches
                            ? kept[index].take()
                            : rows.load(span, index, ptx::evict_first_if(true));
    Terms part{};
    for_each_column(args, span, index, batch, [&](Pair y) { part.add(args, y, max, norm); });
    terms.add(part);
  }
  if (span.has_ends) {
    rows.for_each_end([&](u32, float student, float teacher) {
      terms.add(args, scores_of(args, student, teacher), max, norm);
    });
  }
  return terms;
}

// An Owner for each row. Each of its CTAs takes a slice.
template <class Owner>
CAKE_DEVICE void forward(const Args& args) {
  extern __shared__ KeptBatch kept[];
  const u32 row = blockIdx.x / Owner::kCtas, cta = blockIdx.x % Owner::kCtas;
  const bool is_writer = cta == 0 && threadIdx.x == 0;
  if (args.is_masked(row)) {
    if (is_writer) write_masked(args, row);
    return;
  }
  const Rows rows(args, row);
  const Span span = rows.slice(cta, Owner::kCtas);
  if (config::prefetch && threadIdx.x == 0) rows.prefetch(span, args.kept_batches);
  Owner::open();

  const Moments moments = Owner::total(args, first_pass(args, rows, span, kept));
  Terms terms{};
  if constexpr (has_second_pass(kKind))
    terms = Owner::total(second_pass(args, rows, span, kept, moments.max, moments.norm()));
  if (is_writer) write_results(args, row, moments, terms);
}

// A CTA for each batch of each row, from the last, which forward left in the L2.
CAKE_DEVICE void backward(const Args& args) {
  const u32 batches = max(ceil_div(args.cols / kRunCols, kBatchRuns), 1u);
  const u32 cta = gridDim.x - 1 - blockIdx.x, row = cta / batches, index = cta % batches;
  const Rows rows(args, row);
  const Span span = rows.slice(0, 1);
  if (args.is_masked(row)) {
    if (index == 0) rows.zero_ends();
    for (int i = 0; i < kLoads && span.run(index, i) < span.end; ++i)
      rows.write_run(span.run(index, i), {});
    return;
  }

  Batch batch{};
  if (index < span.batches()) batch = rows.load(span, index, ptx::evict_first_if(false));
  const Gradient gradient(args, row);  // after the loads, which would wait for it
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    StudentRun grad;
#pragma unroll
    for (int j = 0; j < kRunCols / 2; ++j) {
      const FloatPair s = batch.student[i].pair(j), t = batch.teacher[i].pair(j);
      grad.set_pair(j, {gradient(s.low, t.low), gradient(s.high, t.high)});
    }
    if (span.run(index, i) < span.end) rows.write_run(span.run(index, i), grad);
  }
  if (index == 0) {
    rows.for_each_end([&](u32 col, float student, float teacher) {
      rows.write(col, gradient(student, teacher));
    });
  }
}

constexpr int kResident = max(config::resident_threads / kThreads, 1);

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    divergence_kernel(const Args args) {
  wait_for_previous_kernel();
  if constexpr (config::backward) {
    backward(args);
  } else {
    forward<CtaOwner>(args);
  }
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __launch_bounds__(kThreads, kResident) __cluster_dims__(config::cluster)
    divergence_cluster(const Args args) {
  if constexpr (config::cluster > 1) {
    wait_for_previous_kernel();
    forward<ClusterOwner<config::cluster>>(args);
  }
}
#else
static_assert(config::cluster == 1, "a cluster needs sm_90 or later");
#endif

}  // namespace cake::divergence

template __global__ void cake::declare_block<cake::divergence::kThreads, 0>();
