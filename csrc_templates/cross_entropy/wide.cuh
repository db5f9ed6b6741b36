// `fused` for a wide row, which is read once and held across a cluster. Each CTA has a slice of it:
// one batch in registers, and the rest in shared memory. An SM has several CTAs, so that some read
// while others write.
#pragma once

#include "common/bulk_copy.cuh"
#include "common/rows/scheduling.cuh"
#include "cross_entropy/tally.cuh"
#include "cross_entropy/writer.cuh"

namespace cake::cross_entropy {

// A slice's runs after its first batch. They are copied in chunks, each with its own barrier, so
// that work can start on the first while the others are in flight.
class SharedRuns {
 public:
  // Starts the copies. The CTA must sync before `for_each`.
  explicit CAKE_DEVICE SharedRuns(const Row& slice)
      : count_(max<u32>(slice.runs(), kBatch) - kBatch) {
    if (threadIdx.x > 0) return;
#pragma unroll 1
    for (u32 first = 0; first < count_; first += kChunk) barrier(first).init(1);
#pragma unroll 1
    for (u32 first = 0; first < count_; first += kChunk) {
      const u32 bytes = min(count_ - first, kChunk) * kRunBytes;
      barrier(first).arrive_expect_tx(bytes);
      ptx::cp_async_bulk(runs() + first, slice.address(kBatch + first), bytes, barrier(first),
                         ptx::evict_first_if(false));
    }
  }

  // Calls `body(run, values)` for this thread's runs, once they have landed.
  template <class Body>
  CAKE_DEVICE void for_each(Body body) const {
#pragma unroll 1
    for (u32 first = 0; first < count_; first += kChunk) {
      barrier(first).wait(0);
#pragma unroll 4
      for (u32 i = 0; i < kChunk; i += kThreads) {
        if (const u32 run = first + i + threadIdx.x; run < count_) body(kBatch + run, runs()[run]);
      }
    }
  }

 private:
  static constexpr u32 kChunkKib = 16, kChunk = (kChunkKib << 10) / kRunBytes;
  static_assert(kChunk % kThreads == 0);

  static CAKE_DEVICE Values* runs() {
    extern __shared__ __align__(128) Values copied[];
    return copied;
  }
  static CAKE_DEVICE ptx::Mbarrier& barrier(u32 first) {
    __shared__ ptx::Mbarrier barriers[ceil_div<u32>(config::kept_kib, kChunkKib)];
    return barriers[first / kChunk];
  }

  const u32 count_;
};

// The first CTA also takes the values that are in no run, and stores the Stats.
template <int kCtas>
CAKE_DEVICE void fused_wide(const Args& args) {
  const u32 index = blockIdx.x / kCtas, cta = blockIdx.x % kCtas, target = target_col(args, index);
  const Row row(args, index), slice = row.slice(cta, kCtas);
  if (cta == 0) prefetch_a_later_target(args, index);
  if (args.is_ignored(index)) {
    if (cta == 0 && threadIdx.x == 0) args.stats[index] = {kLowest};
    if (cta == 0) row.for_each_end([&](u32 col) { row.write(col, 0); });
    return write_zeros(slice, 0, slice.runs());
  }

  // Start every load. Initializing a barrier has a fence, so those into registers come last.
  if constexpr (kCtas > 1) Exchange::open();
  const SharedRuns in_shared(slice);
  Row::Batch in_registers = slice.load(0);
  __syncthreads();

  // Reduce. No CTA gets the total, and so overwrites a logit, before all have done their reading.
  Tally<kCtas> tally(args);
  const auto add = [&](u32, Values values) { tally.add(values); };
  if (cta == 0) tally.add_the_rest(row, target, args.cols);
  in_registers.for_each(add);
  in_shared.for_each(add);
  if constexpr (kCtas > 1) Exchange::wait_until_open();
  const Stats total = tally.total();
  tally.store(args, index, row, total);

  // Write.
  const Gradient<Math> gradient = gradient_from<Math>(args, index, total);
  const GradientWriter writer(slice, gradient, target);
#pragma unroll
  for (Values& values : in_registers.values) forget(values);
  in_registers.for_each(writer);
  in_shared.for_each(writer);
  if (cta == 0) GradientWriter(row, gradient, target).write_ends();
}

}  // namespace cake::cross_entropy
