// One token's routing, for the GPU and the CPU. `Workers` are a warp's lanes, or one thread.
#pragma once

#include "config.h"
#include "moe_route/problem.h"

namespace cake::moe_route {

constexpr Dtype kDtype = dtype_named(config::dtype);

// An unsigned number that is ordered as the float is. As in `torch.topk`, a NaN is the largest.
// No float has the key 0, which marks what may not be chosen.
CAKE_KERNEL_INLINE u32 key_of(float value) {
  const u32 bits = bits_of(value + 0.0f);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
CAKE_KERNEL_INLINE float value_of(u32 key) { return float_from(key >> 31 ? key ^ 1u << 31 : ~key); }

template <class Workers, class Math>
class Token {
 public:
  CAKE_KERNEL_INLINE Token(const Args& args, u32 token, u32* scratch)
      : args_(args),
        first_(u64(token) * args.experts),
        ids_(args.ids + u64(token) * args.top_k),
        weights_(args.weights + u64(token) * args.top_k),
        scratch_(scratch),
        is_padding_(args.padding && args.padding[token]) {
    if (args.is_sigmoid) return;
    largest_ = value_of(Workers::max(args.experts, [&](u32 e) { return key_of(logit(e)); }));
    total_ = Workers::sum(args.experts, [&](u32 e) { return Math::exp(logit(e) - largest_); });
  }

  CAKE_KERNEL_INLINE void route() const {
    // Where they decide alone, logits tell apart the experts whose scores round to the same.
    const bool limits_groups = args_.top_groups < args_.groups;
    Workers::for_each(args_.experts, [&](u32 e) {
      const float bias = args_.bias ? args_.bias[e] : 0;
      scratch_[e] = key_of(args_.bias || limits_groups ? score(e) + bias : logit(e));
    });
    if (limits_groups) exclude_groups();
    Workers::choose(args_.experts, scratch_, args_.top_k, choices());
    const float divisor = chosen_total();
    Workers::for_each(args_.top_k, [&](u32 k) {
      ids_[k] = is_padding_ ? -1 : int(chosen(k));
      weights_[k] = is_padding_ ? 0 : score(chosen(k)) / divisor * args_.scale;
    });
  }

  CAKE_KERNEL_INLINE void differentiate() const {
    Workers::for_each(args_.top_k,
                      [&](u32 k) { choices()[k] = min<u32>(ids_[k], args_.experts - 1); });
    const float divisor = chosen_total();
    const float mean_grad =
        Workers::sum(args_.top_k, [&](u32 k) { return weights_[k] * score(chosen(k)); }) / divisor;
    // Scores that sum to 1, by renormalizing or as a softmax, all lose what one of them gains.
    const bool all_compete = !args_.is_sigmoid && !args_.renormalizes;
    const float shared = all_compete || args_.renormalizes ? mean_grad : 0;
    Workers::for_each(args_.experts,
                      [&](u32 e) { scratch_[e] = bits_of(all_compete ? -shared : 0); });
    Workers::for_each(args_.top_k,
                      [&](u32 k) { scratch_[chosen(k)] = bits_of(weights_[k] - shared); });
    Workers::for_each(args_.experts, [&](u32 e) {
      const float slope = args_.is_sigmoid ? score(e) * sigmoid(-logit(e)) : score(e);
      const float grad = float_from(scratch_[e]) * slope / divisor * args_.scale;
      static_cast<Bits<kDtype>*>(args_.logits_grad)[first_ + e] = narrow<kDtype>(grad);
    });
  }

 private:
  CAKE_KERNEL_INLINE float logit(u32 e) const {
    return widen<kDtype>(static_cast<const Bits<kDtype>*>(args_.logits)[first_ + e]);
  }
  static CAKE_KERNEL_INLINE float sigmoid(float x) { return 1.0f / (1.0f + Math::exp(-x)); }
  CAKE_KERNEL_INLINE float score(u32 e) const {
    return args_.is_sigmoid ? sigmoid(logit(e)) : Math::exp(logit(e) - largest_) / total_;
  }
  CAKE_KERNEL_INLINE u32* choices() const { return scratch_ + args_.experts + args_.groups; }
  CAKE_KERNEL_INLINE u32 chosen(u32 k) const { return choices()[k]; }

  // The small term is DeepSeek's, for sigmoids that are all zero.
  CAKE_KERNEL_INLINE float chosen_total() const {
    if (!args_.renormalizes) return 1;
    return Workers::sum(args_.top_k, [&](u32 k) { return score(chosen(k)); }) + 1e-20f;
  }

  // A group's score is the sum of its best two. It stays if fewer than `top_groups` beat it.
  CAKE_KERNEL_INLINE void exclude_groups() const {
    const u32 size = args_.experts / args_.groups;
    u32* const group_keys = scratch_ + args_.experts;
    Workers::for_each(args_.groups, [&](u32 group) {
      u32 first = 0, second = 0;
      for (u32 e = group * size; e < (group + 1) * size; ++e)
        second = max(second, min(first, scratch_[e])), first = max(first, scratch_[e]);
      group_keys[group] = key_of(value_of(first) + (size > 1 ? value_of(second) : 0));
    });
    Workers::for_each(args_.groups, [&](u32 group) {
      u32 better = 0;
      for (u32 other = 0; other < args_.groups; ++other) {
        const bool ties = group_keys[other] == group_keys[group];
        better += ties ? other < group : group_keys[other] > group_keys[group];
      }
      for (u32 i = 0; better >= args_.top_groups && i < size; ++i) scratch_[group * size + i] = 0;
    });
  }

  const Args& args_;
  const u64 first_;
  int* const ids_;
  float* const weights_;
  u32* const scratch_;
  const bool is_padding_;
  float largest_ = 0, total_ = 1;  // of the softmax
};

}  // namespace cake::moe_route
