// The kernel of heads that are `tile_cols` wide and rotated whole. A lane holds the same run of
// each half of a few heads, so its pairs need no shuffle and both halves share their angles.
#pragma once

#include "common/rows/scheduling.cuh"
#include "common/rows/tile_sums.cuh"
#include "rope/team.cuh"

namespace cake::rope {

// A template, so that only the programs that use it compile it.
template <int kCols>
class HeadTile {
 public:
  static constexpr int kHeads = config::heads_per_thread;
  using Half = Run<kDtype, kTileRunCols>;
  using Part = Run<Dtype::kFp32, kTileRunCols>;
  using Weight = Run<kWeightDtype, kTileRunCols>;
  using Turn = Rotation<kTileRunCols>;

  struct Weights {
    Weight of[2];
  };
  struct Inputs {
    Half x[kHeads][2], grad[kHeads][2];
    Turn turns[2];
  };

  // `place` has the token, which may be beyond the last, and which of its teams in the stream.
  CAKE_DEVICE HeadTile(const Args& args, int stream, Token place)
      : args_(args),
        stream_(args.stream[stream]),
        is_copied_(config::caches && stream == kV),
        place_(place) {}

  // Forward's grid goes token by token, so that Q and K read the angles from memory once.
  static CAKE_DEVICE HeadTile of_team(const Args& args, u32 team) {
    const auto [token, index] = args.token_teams.split(team);
    const u32 q = args.stream[kQ].teams.inner_size, qk = q + args.stream[kK].teams.inner_size;
    if (config::caches && index >= qk) return {args, kV, {token, index - qk}};
    return {args, index >= q ? kK : kQ, {token, index >= q ? index - q : index}};
  }

  CAKE_DEVICE Inputs load(bool evicts) const {
    const auto policy = ptx::evict_first_if<(config::evict_first_mib > 0)>(evicts);
    const Index position(args_.positions, index_, args_.positions.data != nullptr);
    Inputs in{};
    for_each_half([&](int h, int half) {
      in.x[h][half] =
          Memory::load_or_zero<kDtype, kTileRunCols>(at(stream_.in, h, half), has(h), policy);
      if (!kForm.differentiates_norm()) return;
      in.grad[h][half] =
          Memory::load_or_zero<kDtype, kTileRunCols>(at(stream_.grad, h, half), has(h), policy);
    });
    const AngleRows rows = AngleRows::of(args_, position.checked(args_.positions), token_, 0);
    in.turns[0] = {rows, kCols / 2, col(0)};
    constexpr bool kShares = !config::interleaved && !config::per_column;
    in.turns[1] = kShares ? in.turns[0].of_partner() : Turn(rows, kCols / 2, col(1));
    return in;
  }

  CAKE_DEVICE Weights load_weights() const {
    if (!kHasWeight) return {};
    const auto* const weight = static_cast<const WeightElement*>(stream_.weight);
    const bool exists = !is_copied_ && stream_.heads > 0;
    return {Memory::load_or_zero<kWeightDtype, kTileRunCols>(weight + col(0), exists),
            Memory::load_or_zero<kWeightDtype, kTileRunCols>(weight + col(1), exists)};
  }

  // V goes through the arithmetic too, since a warp may also hold heads of K.
  CAKE_DEVICE void rotate(bool evicts) const {
    const Index slot(args_.slots, index_, config::caches);
    Inputs in = load(evicts);
    const Weights weights = load_weights();
    const float scale = cache_scale(stream_);
    issue_loads_now(blockIdx.x);

    [[maybe_unused]] float inverse = 1;
    if constexpr (config::norms) inverse = Step::inverse_rms(norm_, sum_squares(in));
    CacheElement* const cached =
        cached_head(args_, stream_, slot.checked(args_.slots), first_head_);
    const CacheEncoder encoder(scale);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Half x[2] = {in.x[h][0], in.x[h][1]};
      if constexpr (config::norms) normalize(x, Sums::from_row(h, inverse), weights);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Half y;
#pragma unroll
        for (int i = 0; i < kRunPairs; ++i)
          y.set_pair(i, in.turns[half].pair(i, x[half], x[1 - half]));
        store(h, half, y);
        if constexpr (config::caches) {
          u8* const to = reinterpret_cast<u8*>(cached + (h * stream_.cache.head + col(half)));
          if (is_copied_) y = in.x[h][half];
          if constexpr (kForm.fp8_cache) {
            Memory::store(to, encoder.codes(y), cached && has(h));
          } else {
            Memory::store(to, y, cached && has(h));
          }
        }
      }
    }
  }

  // Adds to this lane's `parts` of the weight's gradient.
  CAKE_DEVICE void differentiate(Inputs& in, Weights weights, Part (&parts)[2]) const {
    const auto grad = [&](int h, int half, int i) {
      return in.turns[half].pair(i, in.grad[h][half], in.grad[h][1 - half]);
    };
    const auto behind = [&](int h, int half, int i) {
      return Step::weighted(norm_, grad(h, half, i), weights.of[half].pair(i));
    };
    const float squares = sum_squares(in), products = sum_products(in, behind);
    forget_heads(in);
    if (!kHoldsFloats) forget(weights.of[0]), forget(weights.of[1]);
    const float own_inverse = Step::inverse_rms(norm_, squares);
    const float own_share = products * own_inverse * own_inverse * (1.0f / kCols);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float inverse = Sums::from_row(h, own_inverse), share = Sums::from_row(h, own_share);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Half result;
#pragma unroll
        for (int i = 0; i < kRunPairs; ++i) {
          const FloatPair x = in.x[h][half].pair(i), normalized = Step::normalized(x, inverse);
          result.set_pair(i, fused_multiply_add(x, -share, behind(h, half, i)) * inverse);
          if (kHasWeight && has(h))
            parts[half].set_pair(
                i, fused_multiply_add(grad(h, half, i), normalized, parts[half].pair(i)));
        }
        store(h, half, result);
      }
    }
  }

 private:
  static constexpr int kLanes = kCols / 2 / kTileRunCols, kRunPairs = kTileRunCols / 2;
  static constexpr bool kHoldsFloats =
      (kForm.differentiates_norm() ? 128 : 48) * kHeads <= 65536 / config::resident_threads;

  // With a constant power of two, the mean is a multiplication.
  struct NormArgs {
    static constexpr u32 cols = kCols;
    float eps, weight_offset;
  };
  using Memory = GlobalMemory<Fit::kAligned, Access::kReadWrite>;
  using Step = NormSteps<GpuMath<kDtype>, NormArgs, kHasWeight, config::round_before_weight>;
  using Sums = TileSums<kLanes, kHeads, 2>;

  static CAKE_DEVICE u32 lane() { return threadIdx.x % kLanes; }
  static CAKE_DEVICE u32 col(int half) { return half * kCols / 2 + lane() * kTileRunCols; }

  template <class Body>
  static CAKE_DEVICE void for_each_half(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) body(i / 2, i % 2);
  }

  CAKE_DEVICE bool has(int h) const { return h < heads_left_; }

  CAKE_DEVICE Element* at(const Heads& heads, int h, int half) const {
    return heads.at<Element>(token_, first_head_) + col(0) + h * heads.head + half * kCols / 2;
  }

  CAKE_DEVICE void store(int h, int half, const Half& values) const {
    Memory::store(reinterpret_cast<u8*>(at(stream_.out, h, half)), values, has(h) && !is_copied_);
  }

  // Over the head that `Sums` gives this lane, in the order of normalize.h.
  template <class Factor>
  static CAKE_DEVICE float sum_products(const Inputs& in, Factor factor) {
    float sums[2 * kHeads];
    for_each_half([&](int h, int half) {
      float terms[kRunPairs];
#pragma unroll
      for (int i = 0; i < kRunPairs; ++i) {
        const FloatPair x = in.x[h][half].pair(i), y = factor(h, half, i);
        terms[i] = fused_multiply_add(x.high, y.high, x.low * y.low);
      }
      sums[2 * h + half] = sum_pairwise(terms);
    });
    return Sums::of_own_row(sums);
  }

  static CAKE_DEVICE float sum_squares(Inputs& in) {
    const float sum =
        sum_products(in, [&](int h, int half, int i) { return in.x[h][half].pair(i); });
    if (!kForm.differentiates_norm()) forget_heads(in);
    return sum;
  }

  static CAKE_DEVICE void forget_heads(Inputs& in) {
    if (!kHoldsFloats) for_each_half([&](int h, int half) { forget(in.x[h][half]); });
  }

  CAKE_DEVICE void normalize(Half (&head)[2], float inverse, const Weights& weights) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kRunPairs; ++i) {
        const FloatPair normalized = Step::normalized(head[half].pair(i), inverse);
        head[half].set_pair(i, Step::weighted(norm_, normalized, weights.of[half].pair(i)));
      }
    }
  }

  const Args& args_;
  const Stream& stream_;
  const bool is_copied_;
  const Token place_;
  const NormArgs norm_{args_.eps, args_.weight_offset};
  const u32 index_ = min(place_.outer, args_.tokens - 1), first_head_ = place_.inner * kHeads;
  const Token token_ = args_.token_index.split(index_);
  const int heads_left_ = place_.outer < args_.tokens ? stream_.heads - first_head_ : 0;
};

}  // namespace cake::rope
