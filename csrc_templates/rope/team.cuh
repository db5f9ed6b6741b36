// The kernel of aligned calls. A team of lanes holds a few heads of one token in registers.
#pragma once

#include "common/formats/encoders.cuh"
#include "common/gpu_math.cuh"
#include "rope/rotation.cuh"

namespace cake::rope {

using CacheEncoder = GeneralEncoder<kCacheFormat, kDtype, __CUDA_ARCH__>;
constexpr u64 kEvictedCols =
    (u64(config::evict_first_mib) << 20) / sizeof(Element) / (1 + kForm.differentiates_norm());

// Loaded with no branch and checked later, so that the two indices do not wait for each other.
struct Index {
  u32 low, high;

  CAKE_DEVICE Index(const Indices& indices, u32 token, bool exists) {
    const u32* const words = indices.words_of(token);
    low = ptx::load_if<Access::kReadOnly, 4>(exists, words).word[0];
    high = ptx::load_if<Access::kReadOnly, 4>(exists && indices.are_wide, words + 1).word[0];
  }
  CAKE_DEVICE u32 checked(const Indices& indices) const { return indices.checked(low, high); }
};

class HeadTeam {
 public:
  // `team` counts those of the stream. One beyond its last has no heads.
  CAKE_DEVICE HeadTeam(const Args& args, int stream, u32 team)
      : args_(args),
        stream_(args.stream[stream]),
        is_copied_(config::caches && stream == kV),
        place_(stream_.teams.split(team)) {}

  CAKE_DEVICE void rotate() const {
    // The grid's end is the input's.
    const bool evicts = gridDim.x - blockIdx.x <= kEvictedCols / (config::threads * kHeld);
    Chunk heads[kHeads];
    load(stream_.in, evicts, heads);
    const WeightChunk weight = load_weight();
    const float scale = cache_scale(stream_);
    const auto rotation = load_rotation();
    if (!is_copied_) {
#pragma unroll
      for (int h = 0; config::norms && h < kHeads; ++h) heads[h] = normalized(heads[h], weight);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) store(h, heads[h] = rounded(rotation.apply(heads[h])));
    }
    CacheElement* const cached =
        cached_head(args_, stream_, slot_.checked(args_.slots), first_head_);
    const CacheEncoder encoder(scale);
#pragma unroll
    for (int h = 0; config::caches && h < kHeads; ++h) {
      u8* const to = reinterpret_cast<u8*>(cached + (h * stream_.cache.head + col_));
      if constexpr (kForm.fp8_cache) {
        Memory::store(to, encoder.codes(heads[h]), cached && has(h));
      } else {
        Memory::store(to, heads[h], cached && has(h));
      }
    }
  }

  // Adds to this lane's `part` of the weight's gradient.
  CAKE_DEVICE void differentiate(Floats& part) const {
    const u32 token_cols = (args_.stream[kQ].heads + args_.stream[kK].heads) * args_.cols;
    const bool evicts = u64(args_.tokens - index_) * token_cols <= kEvictedCols;
    Chunk heads[kHeads], grads[kHeads];
    load(stream_.in, evicts, heads);
    load(stream_.grad, evicts, grads);
    const auto rotation = load_rotation();
    const WeightChunk weight = load_weight();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const Floats grad = rotation.apply(grads[h]);
      const auto behind = [&](int i) {
        return Step::weighted(args_, grad.pair(i), weight.pair(i));
      };
      const float inverse = inverse_rms(heads[h]);
      const float share = sum_products(heads[h], behind) * inverse * inverse * per_col_;
      Chunk result;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const FloatPair x = heads[h].pair(i);
        result.set_pair(i, fused_multiply_add(x, -share, behind(i)) * inverse);
        if (kHasWeight && has(h))
          part.set_pair(
              i, fused_multiply_add(grad.pair(i), Step::normalized(x, inverse), part.pair(i)));
      }
      store(h, result);
    }
  }

 private:
  static constexpr int kHeads = config::heads_per_thread, kHeld = kHeads * kRunCols;

  using Memory = GlobalMemory<Fit::kAligned, Access::kReadWrite>;
  using Step = Norm<GpuMath<kDtype>>;
  using WeightChunk = Run<kWeightDtype, kRunCols>;

  CAKE_DEVICE bool has(int h) const {
    return place_.outer < args_.tokens && col_ < args_.cols && first_head_ + h < stream_.heads;
  }

  CAKE_DEVICE Element* at(const Heads& heads, int h) const {
    return heads.at<Element>(token_, first_head_) + (h * heads.head + col_);
  }

  CAKE_DEVICE void load(const Heads& from, bool evicts, Chunk (&into)[kHeads]) const {
    const auto policy = ptx::evict_first_if<(kEvictedCols > 0)>(evicts);
#pragma unroll
    for (int h = 0; h < kHeads; ++h)
      into[h] = Memory::load_or_zero<kDtype, kRunCols>(at(from, h), has(h), policy);
  }

  CAKE_DEVICE Rotation<kRunCols> load_rotation() const {
    return {AngleRows::of(args_, position_.checked(args_.positions), token_, 0),
            is_copied_ ? 0 : args_.pairs, col_};
  }

  CAKE_DEVICE WeightChunk load_weight() const {
    if (!kHasWeight) return {};
    const auto* const weight = static_cast<const WeightElement*>(stream_.weight) + col_;
    return Memory::load_or_zero<kWeightDtype, kRunCols>(weight, has(0) && !is_copied_);
  }

  CAKE_DEVICE void store(int h, const Chunk& chunk) const {
    Memory::store(reinterpret_cast<u8*>(at(stream_.out, h)), chunk, has(h));
  }

  // A head is at most two of normalize.h's groups, so its order is pairwise throughout.
  template <class Factor>
  static CAKE_DEVICE float sum_products(const Chunk& head, Factor factor) {
    float terms[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const FloatPair x = head.pair(i), y = factor(i);
      terms[i] = fused_multiply_add(x.high, y.high, x.low * y.low);
    }
    return Team::Warp::sum(sum_pairwise(terms));
  }

  CAKE_DEVICE float inverse_rms(const Chunk& head) const {
    return Step::inverse_rms(args_, sum_products(head, [&](int i) { return head.pair(i); }));
  }

  CAKE_DEVICE Chunk normalized(Chunk head, const WeightChunk& weight) const {
    const float inverse = inverse_rms(head);
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      head.set_pair(i,
                    Step::weighted(args_, Step::normalized(head.pair(i), inverse), weight.pair(i)));
    return head;
  }

  static CAKE_DEVICE Chunk rounded(const Floats& values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) chunk.set_pair(i, values.pair(i));
    return chunk;
  }

  const Args& args_;
  const Stream& stream_;
  const bool is_copied_;
  const Token place_;
  const u32 index_ = min(place_.outer, args_.tokens - 1);
  const Index position_{args_.positions, index_, args_.positions.data != nullptr};
  const Index slot_{args_.slots, index_, config::caches};
  const Token token_ = args_.token_index.split(index_);
  const u32 first_head_ = place_.inner * kHeads, col_ = threadIdx.x * kRunCols;
  const float per_col_ = 1.0f / float(args_.cols);
};

}  // namespace cake::rope
