// How the threads that hold a row go along it: in steps, with a chunk for each thread.
#pragma once

#include "common/global_memory.cuh"
#include "common/rows/reduce.cuh"
#include "common/rows/strided.h"

namespace cake {

// Row `index` of `args.rows`, each of `args.cols` columns. Owner is a Team, a Cta or a Cluster. The
// last kEvictedCols values of a matrix are read with an evict-first hint.
template <class Owner, class Args, Dtype kDtype, int kChunkCols, Fit kFit, Access kAccess,
          bool kNested = false, u64 kEvictedCols = 0>
class RowChunks {
 public:
  CAKE_DEVICE RowChunks(const Args& args, u32 index) : args_(args), index_(index) {}

  static CAKE_DEVICE u32 col(u32 step) { return (step * threads() + Owner::thread()) * kChunkCols; }
  CAKE_DEVICE bool has(u32 step) const { return step * threads() * kChunkCols < args_.cols; }
  CAKE_DEVICE u32 index() const { return index_; }

  // The columns that are left. A row beyond the last has none.
  CAKE_DEVICE int room(u32 step) const {
    return (index_ < args_.rows ? args_.cols : 0) - col(step);
  }

  // What lies past the end is zero.
  CAKE_DEVICE Run<kDtype, kChunkCols> load(StridedRows rows, u32 step) const {
    const Element* const values = rows.at<Element, kNested>(index_, col(step));
    return Memory::template load_or_zero<kDtype, kChunkCols>(values, room(step), load_policy());
  }

  // Neighbouring rows may share one's policy.
  CAKE_DEVICE ptx::CachePolicy<(kEvictedCols > 0)> load_policy() const {
    return policy<(kEvictedCols > 0)>();
  }

  // The row's first N values, for every thread.
  template <int N>
  CAKE_DEVICE Run<kDtype, N> load_start(StridedRows rows) const {
    const int room = index_ < args_.rows ? args_.cols : 0;
    return Memory::template load_or_zero<kDtype, N>(rows.at<Element, kNested>(index_, 0), room);
  }

  // From a vector that all rows share, such as a weight.
  template <Dtype kType>
  CAKE_DEVICE Run<kType, kChunkCols> load_vector(const void* vector, u32 step) const {
    const auto* const values = static_cast<const Bits<kType>*>(vector) + col(step);
    return GlobalMemory<kFit>::template load_or_zero<kType, kChunkCols>(values, room(step));
  }

  // Values, or their codes, of which a `Stored` holds kPacked.
  template <class Stored, int kPacked = 1, int N>
  CAKE_DEVICE void store(StridedRows rows, u32 step, Words<N> words) const {
    u8* const to = reinterpret_cast<u8*>(rows.at<Stored, kNested>(index_, col(step) / kPacked));
    Memory::store(to, words, room(step) / kPacked * int(sizeof(Stored)));
  }

  // Into the L2: the first kSteps, with a request for each line, or all of an aligned row in one.
  template <int kSteps>
  CAKE_DEVICE void prefetch_lines(StridedRows rows) const {
    const bool starts_line = Owner::thread() * sizeof(Run<kDtype, kChunkCols>) % 128 == 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (starts_line && room(step) > 0)
        ptx::prefetch_to_l2(rows.at<Element, kNested>(index_, col(step)));
    }
  }
  CAKE_DEVICE void prefetch_whole(StridedRows rows) const {
    if (kFit == Fit::kAligned && Owner::thread() == 0 && room(0) > 0) {
      ptx::prefetch_to_l2(rows.at<Element, kNested>(index_, 0), args_.cols * sizeof(Element),
                          policy<true>());
    }
  }

 private:
  using Element = Bits<kDtype>;
  using Memory = GlobalMemory<kFit, kAccess>;

  static CAKE_DEVICE u32 threads() { return Owner::kCtas * Owner::threads(); }

  template <bool kHasHint>
  CAKE_DEVICE auto policy() const {
    return ptx::evict_first_if<kHasHint>(u64(args_.rows - index_) * args_.cols <= kEvictedCols);
  }

  const Args& args_;
  const u32 index_;
};

}  // namespace cake
