// Each form as its passes over a student's row and its teacher's, for both devices.
#pragma once

#include "divergence/formulas.h"

namespace cake::divergence {

// A masked token has no visible columns, so it is not read and its gradient is zero.
struct Spec {
  using Args = divergence::Args;
  static constexpr int kInputs = 2;
  static constexpr Dtype kDtype = kStudent, kSecondDtype = kTeacher;
  static constexpr bool kPaddingIsNeutral = !config::capped;  // a cap makes it finite

  static CAKE_KERNEL_INLINE float padding(const Args&) { return float_from(0xFF800000); }  // -inf
  static CAKE_KERNEL_INLINE float masked_result() { return 0; }
};

// An online softmax of both rows. Each thread sums below its own maxima, so one reduction is
// enough.
template <class Row>
CAKE_KERNEL_INLINE Moments moments_of(const Args& args, Row& row) {
  Moments own = Moments::of_nothing();
  row.for_each_block([&](held::Maxima logits, auto fold) {
    if constexpr (kKind != Kind::kCosine) {
      const Pair top = scores_of(args, logits.first, logits.second);
      own = own.below(
          args, {Math::max(own.max.student, top.student), Math::max(own.max.teacher, top.teacher)});
    }
    own.merge(fold(Masses(), [&, max = own.max](Masses& sums, float student, float teacher) {
      sums.add(args, scores_of(args, student, teacher), max);
    }));
  });
  return row.reduce(own, Moments::of_nothing(), [&](auto lanes, Moments each) {
    if constexpr (kKind != Kind::kCosine) {
      Pair max = each.max;
      lanes.reduce([](float a, float b) { return Math::max(a, b); }, max.student, max.teacher);
      each = each.below(args, max);
      if (config::entropy) each.q_log_q = lanes.sum(each.q_log_q);
    }
    lanes.reduce([](float a, float b) { return a + b; }, each.mass.student, each.mass.teacher);
    if (!has_second_pass(kKind)) each.cross = lanes.sum(each.cross);
    return each;
  });
}

template <class Row>
CAKE_KERNEL_INLINE Terms terms_of(const Args& args, Row& row, Pair max, Pair norm) {
  const Terms own = row.fold(Terms(), [&](Terms& sums, float student, float teacher) {
    sums.add(args, scores_of(args, student, teacher), max, norm);
  });
  const auto [total] = row.sum(held::Sums<2>{own.mean, own.rest});
  return {total[0], total[1]};
}

template <class Row>
CAKE_KERNEL_INLINE Summary forward(const Args& args, Row& row) {
  const Moments moments = moments_of(args, row);
  const Pair norm = moments.norm();
  Terms terms{};
  if constexpr (has_second_pass(kKind)) terms = terms_of(args, row, moments.max, norm);
  const Summary summary = summary_of(moments, norm, terms);
  if (row.is_leader()) write_results(args, row.index(), moments, terms, summary);
  return summary;
}

template <class Row>
CAKE_KERNEL_INLINE void compute(const Args& args, Row& row) {
  if constexpr (!config::gradient) {
    forward(args, row);
  } else {
    const float upstream = args.upstream[row.index()];
    if constexpr (config::results) {
      row.write(Gradient(args, forward(args, row), upstream));
    } else {
      row.write(Gradient(args, args.summary[row.index()], upstream));
    }
  }
}

}  // namespace cake::divergence
