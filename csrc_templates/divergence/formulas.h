// The divergences and their gradients, for both devices. p is the teacher's probability of a class
// and q the student's. Logarithms are to base 2 until a result is written.
#pragma once

#include "common/rows/softmax.h"
#include "config.h"
#include "divergence/functions.h"
#include "divergence/problem.h"

namespace cake::divergence {

constexpr Kind kKind = kind_named(config::kind);
constexpr Dtype kStudent = dtype_named(config::dtype);
constexpr Dtype kTeacher = teacher_dtype_named(config::teacher_dtype, kStudent);
constexpr float kLn2 = 1 / kLog2E;

CAKE_KERNEL_INLINE float score_of(const Model& model, float logit) {
  return config::capped && model.tanh_scale != 0 ? Math::tanh(logit * model.tanh_scale) : logit;
}

// A class that is masked in both rows counts as zero in their cosine.
CAKE_KERNEL_INLINE Pair scores_of(const Args& args, float student_logit, float teacher_logit) {
  const Pair y{score_of(args.student, student_logit), score_of(args.teacher, teacher_logit)};
  const bool is_dropped = kKind == Kind::kCosine && y.student < kLowest && y.teacher < kLowest;
  return {is_dropped ? 0 : y.student, is_dropped ? 0 : y.teacher};
}

// sum + weight * value, where a class with no probability adds nothing, though its log is infinite.
CAKE_KERNEL_INLINE float add_weighted(float sum, float weight, float value) {
  return weight == 0 ? sum : fused_multiply_add(weight, value, sum);
}

// log q and log p, if `norm` is the row's.
CAKE_KERNEL_INLINE Pair logs_of(const Args& args, Pair y, Pair max, Pair norm) {
  return {fused_multiply_add(y.student - max.student, args.student.exp2_scale, -norm.student),
          fused_multiply_add(y.teacher - max.teacher, args.teacher.exp2_scale, -norm.teacher)};
}

// The first pass's sums. Here p and q are relative to the largest.
struct Masses {
  Pair mass;    // the sums of q and of p; for the cosine, of the squared scores
  float cross;  // of p log(p / q), of q log(q / p), or of the scores' products
  float q_log_q;

  // Of one class, which must be at most `max`.
  CAKE_KERNEL_INLINE void add(const Args& args, Pair y, Pair max) {
    if constexpr (kKind == Kind::kCosine) {
      mass.student = fused_multiply_add(y.student, y.student, mass.student);
      mass.teacher = fused_multiply_add(y.teacher, y.teacher, mass.teacher);
      cross = fused_multiply_add(y.student, y.teacher, cross);
    } else {
      const Pair log = logs_of(args, y, max, {});
      const Pair each{Math::exp2(log.student), Math::exp2(log.teacher)};
      mass = {mass.student + each.student, mass.teacher + each.teacher};
      add_logs(each, log);
    }
  }

  // Of other classes, below the same maxima.
  CAKE_KERNEL_INLINE void merge(const Masses& other) {
    mass = {mass.student + other.mass.student, mass.teacher + other.mass.teacher};
    if (!has_second_pass(kKind)) cross += other.cross;
    if (config::entropy) q_log_q += other.q_log_q;
  }

  CAKE_KERNEL_INLINE void add_logs(Pair weight, Pair log) {
    const float log_ratio = log.teacher - log.student;
    if (kKind == Kind::kKl) cross = add_weighted(cross, weight.teacher, log_ratio);
    if (kKind == Kind::kReverseKl) cross = add_weighted(cross, weight.student, -log_ratio);
    if (config::entropy) q_log_q = add_weighted(q_log_q, weight.student, log.student);
  }
};

struct Moments : Masses {
  Pair max;

  // The maxima are finite even if every score is -infinity.
  static CAKE_KERNEL_INLINE Moments of_nothing() { return {{}, {kLowest, kLowest}}; }

  // The same sums below greater maxima, where every log is lower by the same shift.
  CAKE_KERNEL_INLINE Moments below(const Args& args, Pair new_max) const {
    const Pair shift = logs_of(args, max, new_max, {});
    const Pair factor{Math::exp2(shift.student), Math::exp2(shift.teacher)};
    Moments shifted{{{mass.student * factor.student, mass.teacher * factor.teacher}}, new_max};
    if (kKind == Kind::kKl) shifted.cross = add_weighted(0, factor.teacher, cross);
    if (kKind == Kind::kReverseKl) shifted.cross = add_weighted(0, factor.student, cross);
    if (config::entropy) shifted.q_log_q = q_log_q * factor.student;
    shifted.add_logs(shifted.mass, shift);
    return shifted;
  }

  CAKE_KERNEL_INLINE Pair norm() const {
    const auto of = [](float sum) {
      if (kKind == Kind::kCosine) return sum == 0 ? 0 : 1 / square_root(sum);
      return Math::log2(sum);
    };
    return {of(mass.student), of(mass.teacher)};
  }
};

// p / q is taken to be at most 2^40, which keeps it finite, and moves no more than 2^-40 of p to q.
constexpr float kMostLogRatio = 40;

// m / q, for the mixture m.
CAKE_KERNEL_INLINE float mixture_over_q(const Args& args, float p_over_q) {
  return fused_multiply_add(args.mixture.teacher, p_over_q, args.mixture.student);
}

CAKE_KERNEL_INLINE float sign(float x) { return float(x > 0) - float(x < 0); }

// The second pass, of the kinds that have one.
struct Terms {
  float mean;  // JSD: KL(Q, M). TVD: the sum of q sign(q - p).
  float rest;  // JSD: KL(P, M). TVD: the sum of |q - p|.

  CAKE_KERNEL_INLINE void add(const Args& args, Pair y, Pair max, Pair norm) {
    const Pair log = logs_of(args, y, max, norm);
    if constexpr (kKind == Kind::kJsd) {
      // By way of p / q, so that rows which are equal give exactly zero.
      const float log_p = Math::max(log.teacher, kLowest);
      const float log_q = Math::max(log.student, log_p - kMostLogRatio);
      const float log_ratio = log_p - log_q, ratio = Math::exp2(log_ratio), q = Math::exp2(log_q);
      const float log_m_over_q = Math::fast_log2(mixture_over_q(args, ratio));
      mean = fused_multiply_add(q, -log_m_over_q, mean);
      rest = fused_multiply_add(q * ratio, log_ratio - log_m_over_q, rest);
    } else {
      const float q = Math::exp2(log.student), difference = q - Math::exp2(log.teacher);
      mean = fused_multiply_add(q, sign(difference), mean);
      rest += Math::abs(difference);
    }
  }

  CAKE_KERNEL_INLINE void merge(const Terms& other) { mean += other.mean, rest += other.rest; }
};

CAKE_KERNEL_INLINE Summary summary_of(Moments moments, Pair norm, Terms terms) {
  const Pair mass = moments.mass;
  if (kKind == Kind::kCosine) return {{}, norm, moments.cross * norm.student * norm.teacher};
  if (kKind == Kind::kReverseKl)
    return {moments.max, norm,
            moments.cross / mass.student + Math::log2(mass.teacher / mass.student)};
  return {moments.max, norm, terms.mean};
}

CAKE_KERNEL_INLINE float divergence_of(const Args& args, Moments moments, Terms terms, float mean) {
  const Pair mass = moments.mass;
  if (kKind == Kind::kKl)
    return kLn2 * (moments.cross / mass.teacher + Math::log2(mass.student / mass.teacher));
  if (kKind == Kind::kReverseKl) return kLn2 * mean;
  if (kKind == Kind::kJsd)
    return kLn2 * (args.mixture.student * mean + args.mixture.teacher * terms.rest);
  if (kKind == Kind::kTvd) return terms.rest / 2;
  return 1 - mean;
}

CAKE_KERNEL_INLINE void write_results(const Args& args, u32 row, Moments moments, Terms terms,
                                      Summary summary) {
  float divergence = 0, entropy = 0;
  if (args.is_masked(row)) {
    summary = {};
  } else {
    // Rounding may leave it just below zero.
    divergence = Math::max(divergence_of(args, moments, terms, summary.mean), 0);
    if (config::entropy && kKind != Kind::kCosine)
      entropy = kLn2 * (summary.norm.student - moments.q_log_q / moments.mass.student);
  }
  args.divergence[row] = divergence, args.entropy[row] = entropy, args.summary[row] = summary;
}

// The gradient of the student's logits, in a row that is not masked.
class Gradient {
 public:
  CAKE_KERNEL_INLINE Gradient(const Args& args, Summary row, float upstream)
      : args_(args), row_(row), factor_(upstream * constant_factor()) {}

  CAKE_KERNEL_INLINE float operator()(float student_logit, float teacher_logit) const {
    const Pair y = scores_of(args_, student_logit, teacher_logit);
    const float gradient = factor_ * varying_factor(y);
    if (!config::capped || args_.student.tanh_scale == 0) return gradient;
    return gradient * args_.student.tanh_scale * fused_multiply_add(-y.student, y.student, 1);
  }

 private:
  CAKE_KERNEL_INLINE float constant_factor() const {
    const float slope = args_.student.exp2_scale * kLn2;  // of the softmax's input, by the score
    if (kKind == Kind::kKl) return slope;
    if (kKind == Kind::kReverseKl) return slope * kLn2;
    if (kKind == Kind::kJsd) return slope * kLn2 * args_.mixture.student;
    if (kKind == Kind::kTvd) return slope / 2;
    return row_.norm.student;
  }

  CAKE_KERNEL_INLINE float varying_factor(Pair y) const {
    if (kKind == Kind::kCosine)
      return row_.mean * (y.student * row_.norm.student) - y.teacher * row_.norm.teacher;
    const Pair log = logs_of(args_, y, row_.max, row_.norm);
    const float q = Math::exp2(log.student), log_ratio = log.teacher - log.student;
    if (kKind == Kind::kKl) return q - Math::exp2(log.teacher);
    if (kKind == Kind::kTvd) return q * (sign(q - Math::exp2(log.teacher)) - row_.mean);
    if (kKind == Kind::kReverseKl) return add_weighted(0, q, -log_ratio - row_.mean);
    const float ratio = Math::exp2(min(log_ratio, kMostLogRatio));
    return add_weighted(0, q, -Math::fast_log2(mixture_over_q(args_, ratio)) - row_.mean);
  }

  const Args& args_;
  const Summary row_;
  const float factor_;
};

}  // namespace cake::divergence
