// A thread's share of the work: the same 16 bytes of each row in a group.
#pragma once

#include "common/global_memory.cuh"
#include "embedding/problem.h"

namespace cake::embedding {

template <Dtype kDtype, Fit kFit>
class Columns {
 public:
  static constexpr int kCols = kChunkBytes / bytes_of(kDtype);
  using Chunk = Run<kDtype, kCols>;

  // Neighbouring threads go along a row's stripe, and then on to the next group.
  CAKE_DEVICE Columns(const Args& args, u32 thread)
      : group(args.per_stripe.divide(thread)),
        chunk(blockIdx.y * args.stripe_chunks + thread - group * args.stripe_chunks),
        args_(args) {}

  CAKE_DEVICE bool is_past_the_end() const { return chunk >= args_.chunks; }

  // Zeros unless `live`. It may be given a cache policy.
  template <class... Policy>
  CAKE_DEVICE Chunk load(u32 row, bool live, Policy... policy) const {
    const Element* const from = args_.from.at<Element, false>(row, chunk * kCols);
    return Memory::template load_or_zero<kDtype, kCols>(from, live ? room() : 0, policy...);
  }

  CAKE_DEVICE void store(u32 row, Chunk values, bool live = true) const {
    u8* const to = reinterpret_cast<u8*>(args_.to.at<Element, false>(row, chunk * kCols));
    Memory::store(to, values, live ? room() * sizeof(Element) : 0);
  }

  static CAKE_DEVICE Chunk splat(u32 word) { return {{{word, word, word, word}}}; }

  const u32 group, chunk;

 private:
  using Element = Bits<kDtype>;
  using Memory = GlobalMemory<kFit>;

  CAKE_DEVICE int room() const { return kFit == Fit::kAny ? args_.cols - chunk * kCols : kCols; }

  const Args& args_;
};

}  // namespace cake::embedding
