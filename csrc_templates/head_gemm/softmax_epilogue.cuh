// Reduces each row of a tile to a `TokenPartial`, so that its logits never reach memory.
#pragma once

#include "common/gemm/fragment.cuh"
#include "head_gemm/problem.h"

namespace cake::head_gemm {

template <Dtype kDtype, bool kCapped, bool kAllExtras>
class SoftmaxEpilogue : gemm::Fragment<kDtype> {
  using Base = gemm::Fragment<kDtype>;
  using Base::col_, Base::cols_, Base::quarter, Base::row, Base::rows_;

 public:
  template <class Call>
  CAKE_DEVICE SoftmaxEpilogue(const Call& call, gemm::Tile tile)
      : Base(tile, call.size.m, call.size.n), args_(call.args) {}

  CAKE_DEVICE void prefetch() const { ptx::prefetch_to_l1(target_of(quarter() % 2)); }

  CAKE_DEVICE void run(const float* sums) const {
    TokenPartial partials[2];
    if (__all_sync(~0u, col_ + kPartialCols <= cols_)) {
      reduce<false>(sums, partials);
    } else {
      reduce<true>(sums, partials);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const TokenPartial all = partials[r].reduced<kAllExtras>(Lanes<4>(), args_.transform);
      if (quarter() == 0 && row(r) < rows_)
        args_.partials[u64(col_ / kPartialCols) * args_.size.m + row(r)] = all;
    }
  }

 private:
  // A whole row's logits would not fit in the registers beside the accumulators.
  static constexpr int kPieceCols = kAllExtras ? 64 : 128, kGroups = kPieceCols / 32;

  CAKE_DEVICE const i64* target_of(int r) const { return args_.target + min(row(r), rows_ - 1); }

  // Logits are rounded first, as they are where backward stores them.
  template <bool kRagged>
  CAKE_DEVICE void reduce(const float* sums, TokenPartial (&partials)[2]) const {
    const u32 targets[] = {target_class(*target_of(0)), target_class(*target_of(1))};
#pragma unroll
    for (int left = 0; left < kPartialCols; left += kPieceCols) {
      typename Base::Group groups[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        groups[g] = this->rounded(sums, left / 32 + g, {args_.bias});
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const TokenPartial piece = of_piece<kRagged>(groups, r, left, targets[r]);
        partials[r] = left == 0 ? piece : partials[r].merged<kAllExtras>(piece, args_.transform);
      }
    }
  }

  template <bool kRagged>
  CAKE_DEVICE TokenPartial of_piece(const typename Base::Group (&groups)[kGroups], int r, int left,
                                    u32 target) const {
    float logits[8 * kGroups];
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const FloatPair pair = groups[i / 4].row[r].pair(i % 4);
      logits[2 * i] = pair.low, logits[2 * i + 1] = pair.high;
    }
    const u32 first = args_.vocab_start + col_ + left + 2 * quarter();
    const auto class_of = [&](int i) { return first + i / 2 * 8 + i % 2; };
    return token_partial<kDtype, kCapped, kAllExtras, kRagged>(
        logits, class_of, target, args_.transform, args_.vocab_start + cols_);
  }

  const Args& args_;
};

}  // namespace cake::head_gemm
