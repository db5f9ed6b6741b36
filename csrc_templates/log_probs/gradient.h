// The gradient of a row's logits, from those of its log-probability and its entropy. With p the
// softmax of z:
//   d log p_t / dz_j = [j = t] - p_j        d entropy / dz_j = p_j (E[z] - z_j)
#pragma once

#include "common/rows/token_stats.h"

namespace cake::log_probs {

// What backward keeps of a whole row. The first three are as in TokenPartial.
struct alignas(16) RowSoftmax {
  float max, target;
  float exp_sum;        // NaN if the target is out of range
  float mean_exponent;  // weighted by p
};

template <bool kCapped>
class Gradient {
 public:
  CAKE_KERNEL_INLINE Gradient(LogitTransform transform, RowSoftmax row, float log_prob_grad,
                              float entropy_grad)
      : transform_(transform), max_(row.max) {
    const auto [exp, exponent] = transform.term(row.target, row.max);
    const float scale = kCapped ? transform.scale() * transform.cap_scale : transform.scale();
    const float factor = scale / (row.exp_sum + exp), of_log_prob = log_prob_grad * factor;
    per_exponent_ = entropy_grad * factor * float(-1 / kLog2E);
    constant_ = -of_log_prob - per_exponent_ * row.mean_exponent;
    // 1 - p_t is the rivals' share, which keeps its precision where p_t rounds to 1.
    of_target_ = through_cap(
        of_log_prob * row.exp_sum + per_exponent_ * exp * (exponent - row.mean_exponent),
        row.target);
  }

  // `y` is LogitTransform's.
  CAKE_KERNEL_INLINE float of_rival(float y) const {
    const auto [exp, exponent] = transform_.term(y, max_);
    return through_cap(exp * fused_multiply_add(per_exponent_, exponent, constant_), y);
  }

  CAKE_KERNEL_INLINE float of_target() const { return of_target_; }

 private:
  static CAKE_KERNEL_INLINE float through_cap(float gradient, float y) {
    return kCapped ? gradient * fused_multiply_add(-y, y, 1.0f) : gradient;
  }

  LogitTransform transform_;
  float max_, per_exponent_, constant_, of_target_;
};

}  // namespace cake::log_probs
