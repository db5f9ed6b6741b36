// Groups the tokens by id in one launch, with a stable counting sort. An id's low bits name its
// CTA, which spreads a vocabulary's frequent ids. Each CTA reads every id: those of earlier CTAs
// tell it where its entries start, so CTAs exchange nothing.
#pragma once

#include "common/rows/reduce.cuh"
#include "embedding/problem.h"

namespace cake::embedding {

extern __shared__ SortShared sort_shared[];

// Memory would idle during the sort, so in each round 2^sort_bits CTAs ask the L2 for more of what
// is summed next. A round is about what memory delivers while a batch of ids is scanned.
template <u32 kWarps>
CAKE_DEVICE void prefetch_gradient(const Args& args, u64 round) {
  constexpr u32 kBytes = (48 << 10) / kWarps;
  const u64 part = ((round << args.sort_bits) + blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == 0 && part < args.prefetch_bytes / kBytes)
    ptx::prefetch_to_l2(args.from.at<u8>(0, part * kBytes), kBytes, ptx::evict_first_if(true));
}

// Each warp has a run of tokens, a queue of those that are the CTA's own, and a histogram with a
// bin for each of the CTA's rows. Thread i also owns bin i. Only an id's low word is read.
class SortCta {
 public:
  CAKE_DEVICE explicit SortCta(const Args& args) : args_(args) {}

  CAKE_DEVICE void sort() {
#pragma unroll 1
    for (u32 bin = lane_; bin < bins_; bin += kWarpSize) histogram_[bin] = 0;
    u32 below = 0;
    for (u32 batch = 0; batch < batches_; ++batch) below += scan<true>(batch);
    shared_.below[warp_] = __reduce_add_sync(~0u, below);
    __syncthreads();
    find_starts();
    __syncthreads();

    // If the queue could not hold the whole run, it is filled again for each batch.
    const bool refills = queued_ > kBatch || batches_ * kBatch > 1 << 16;
    for (u32 batch = 0; batch < (refills ? batches_ : 1); ++batch) {
      if (refills) queued_ = 0, scan<false>(batch);
      place(first_token(batch));
    }
  }

 private:
  static constexpr int kLoads = kBatch / kWarpSize;
  static_assert(kMaxBins < kSortThreads && kSortWarps == kWarpSize);

  // Queues a batch's own tokens in order. Returns how many of this thread's are earlier CTAs'.
  template <bool kIsFirstPass>
  CAKE_DEVICE u32 scan(u32 batch) {
    const u32 first = first_token(batch) + lane_;
    const u32* const from = static_cast<const u32*>(args_.ids) + (first << args_.has_wide_ids);
    const int room = args_.tokens - first, step = kWarpSize << args_.has_wide_ids;
    u32 ids[kLoads], below = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i)  // tokens past the end pass for padding
      ids[i] = i * kWarpSize < room ? from[i * step] : args_.padding_row;
    if (kIsFirstPass) prefetch_gradient<kSortWarps>(args_, batch);  // which must not delay the ids
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 cta = ids[i] & (ctas_ - 1);
      const bool counts = ids[i] != args_.padding_row, is_own = counts & (cta == blockIdx.x);
      below += counts & (cta < blockIdx.x);
      const u32 own = __ballot_sync(~0u, is_own);
      if (own == 0) continue;
      if (is_own) {
        shared_.queues[warp_][(queued_ + lanes_before(own)) % kBatch] = first + i * kWarpSize;
        if (kIsFirstPass) atomicAdd(&histogram_[bin_of(ids[i])], 1);
      }
      queued_ += __popc(own);
    }
    __syncwarp();
    return below;
  }

  // Also leaves in each warp's histogram what the warps before it have counted.
  CAKE_DEVICE void find_starts() const {
    const u32 bin = threadIdx.x;
    u32 count = 0;
    if (bin < bins_) {
#pragma unroll
      for (auto& histogram : shared_.histograms) {
        const u32 before = count;
        count += histogram[bin], histogram[bin] = before;
      }
    }
    const u32 end_in_warp = inclusive_sum(count);
    if (lane_ == kWarpSize - 1) shared_.warp_sums[warp_] = end_in_warp;
    __syncthreads();

    u32 earlier = shared_.below[lane_];
    if (lane_ < warp_) earlier += shared_.warp_sums[lane_];
    const u32 start = __reduce_add_sync(~0u, earlier) + end_in_warp - count;
    if (bin > bins_) return;
    shared_.starts[bin] = start;
    if (row_of(bin) < args_.rows) args_.workspace.is_used[row_of(bin)] = count > 0;
    if (bin == bins_ && blockIdx.x == ctas_ - 1) args_.workspace.summary->entries = start;
  }

  // Writes the entries of the queued tokens, which are from `first` on.
  CAKE_DEVICE void place(u32 first) const {
#pragma unroll 1
    for (u32 index = lane_; index - lane_ < queued_; index += kWarpSize) {
      const u32 token = first + u16(shared_.queues[warp_][min(index, queued_ - 1)] - first);
      const u32 bin = bin_of(args_.id(token)), start = shared_.starts[bin];
      const u32 alike = __match_any_sync(~0u, index < queued_ ? bin : bins_);
      const u32 rank = histogram_[bin] + lanes_before(alike);
      __syncwarp();
      if (index < queued_) {
        const u32 count = shared_.starts[bin + 1] - start;
        args_.workspace.entries[start + rank] = {token, row_of(bin), rank, count};
        if (lanes_before(alike) == 0) histogram_[bin] = rank + __popc(alike);
      }
      __syncwarp();
    }
  }

  // A bad id gets a bin too, but then nothing reads the entries.
  CAKE_DEVICE u32 bin_of(u32 id) const { return min(id >> args_.sort_bits, bins_ - 1); }
  CAKE_DEVICE u32 first_token(u32 batch) const { return (warp_ * batches_ + batch) * kBatch; }
  CAKE_DEVICE u32 row_of(u32 bin) const { return bin * ctas_ + blockIdx.x; }
  CAKE_DEVICE u32 lanes_before(u32 mask) const { return __popc(mask & (1u << lane_) - 1); }

  const Args& args_;
  SortShared& shared_ = sort_shared[0];
  const u32 bins_ = args_.bins, batches_ = args_.batches(), ctas_ = 1 << args_.sort_bits;
  const u32 warp_ = threadIdx.x / kWarpSize, lane_ = threadIdx.x % kWarpSize;
  u32* const histogram_ = shared_.histograms[warp_];
  u32 queued_ = 0;
};

}  // namespace cake::embedding
