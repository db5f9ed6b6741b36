// One head, a column at a time: the CPU's kernel, and the GPU's for any size and alignment.
#pragma once

#include "rope/configured.h"

namespace cake::rope {

// `Workers` are a warp or one thread. They give `for_each(first, end, body)`, `sum_products`, and
// `encode` for an FP8 cache.
template <class Workers>
class Head {
 public:
  CAKE_KERNEL_INLINE Head(const Args& args, int stream, u32 index, u32 head)
      : args_(args),
        stream_(args.stream[stream]),
        is_copied_(config::caches && stream == kV),
        index_(index),
        head_(head) {}

  // A worker reads both columns of a pair before it writes either, so it may work in place.
  CAKE_KERNEL_INLINE void rotate() {
    if (config::norms && !is_copied_) find_inverse();
    Workers::for_each(0, pairs_, [&](int pair) {
      const int first = config::interleaved ? 2 * pair : pair, second = partner(first, false);
      const float a = normalized(first), b = normalized(second);
      write(first, turned(first, false, a, b));
      write(second, turned(second, true, b, a));
    });
    Workers::for_each(2 * pairs_, args_.cols, [&](int col) { write(col, normalized(col)); });
  }

  // Adds to `part` of the weight's gradient, unless it is null.
  CAKE_KERNEL_INLINE void differentiate(float* part) {
    find_inverse();
    const auto behind = [&](int col) { return Step::weighted(args_, grad(col), weight(col)); };
    const float products =
        Workers::sum_products(args_.cols, [&](int col) { return x(col); }, behind);
    const float share = products * inverse_ * inverse_ * (1.0f / float(args_.cols));
    Workers::for_each(0, args_.cols, [&](int col) {
      write(col, fused_multiply_add(x(col), -share, behind(col)) * inverse_);
      if (kHasWeight && part) part[col] += grad(col) * Step::normalized(x(col), inverse_);
    });
  }

 private:
  struct Math {
    using Real = float;
    static CAKE_KERNEL_INLINE float rounded(float x) { return widen<kDtype>(narrow<kDtype>(x)); }
  };
  using Step = Norm<Math>;

  CAKE_KERNEL_INLINE float x(int col) const { return widen<kDtype>(in_[col]); }

  CAKE_KERNEL_INLINE float weight(int col) const {
    if (!kHasWeight) return 0;
    return widen<kWeightDtype>(static_cast<const WeightElement*>(stream_.weight)[col]);
  }

  CAKE_KERNEL_INLINE void find_inverse() {
    const auto value = [&](int col) { return x(col); };
    inverse_ = Step::inverse_rms(args_, Workers::sum_products(args_.cols, value, value));
  }

  CAKE_KERNEL_INLINE float normalized(int col) const {
    if (!config::norms || is_copied_) return x(col);
    return Math::rounded(Step::weighted(args_, Step::normalized(x(col), inverse_), weight(col)));
  }

  CAKE_KERNEL_INLINE int partner(int col, bool is_second) const {
    const int distance = config::interleaved ? 1 : pairs_;
    return is_second ? col - distance : col + distance;
  }

  // In backward, a column's sine is the one by which forward multiplied it.
  CAKE_KERNEL_INLINE float turned(int col, bool is_second, float own, float other) const {
    if (!angles_.exist) return float_from(0x7FFFFFFF);
    const int pair = config::interleaved ? col / 2 : col - is_second * pairs_;
    const int cos_at = config::per_column ? col : pair;
    const int sin_at = config::per_column && config::backward ? partner(col, is_second) : cos_at;
    const float sin = widen<kAngleDtype>(angles_.sin[sin_at]) * sine_sign(is_second);
    return fused_multiply_add(own, widen<kAngleDtype>(angles_.cos[cos_at]), other * sin);
  }

  // Of the norm's result.
  CAKE_KERNEL_INLINE float grad(int col) const {
    const Element* const upstream = stream_.grad.template at<Element>(token_, head_);
    const float own = widen<kDtype>(upstream[col]);
    if (col >= 2 * pairs_) return own;
    const bool is_second = config::interleaved ? col % 2 : col >= pairs_;
    return turned(col, is_second, own, widen<kDtype>(upstream[partner(col, is_second)]));
  }

  CAKE_KERNEL_INLINE void write(int col, float value) const {
    const Element rounded = narrow<kDtype>(value);
    if (!is_copied_) out_[col] = rounded;
    if (!cached_) return;
    cached_[col] = kForm.fp8_cache ? Workers::encode(rounded, scale_) : rounded;
  }

  const Args& args_;
  const Stream& stream_;
  const bool is_copied_;
  const u32 index_, head_;
  const int pairs_ = is_copied_ ? 0 : args_.pairs;
  const Token token_ = args_.token_index.split(index_);
  const AngleRows angles_ = AngleRows::of(args_, args_.positions.at(index_), token_, head_);
  const Element* const in_ = stream_.in.template at<Element>(token_, head_);
  Element* const out_ = stream_.out.template at<Element>(token_, head_);
  CacheElement* const cached_ = cached_head(args_, stream_, args_.slots.at(index_), head_);
  const float scale_ = cache_scale(stream_);
  float inverse_ = 1;
};

}  // namespace cake::rope
