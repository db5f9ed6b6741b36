// The divergences on the CPU, with one row a task. The inner loops are written for the vectorizer.
#include <string.h>

#include "common/cpu_parallel.h"
#include "divergence/formulas.h"

namespace cake::divergence {
namespace {

// Of one row, from some column on.
struct Logits {
  const Bits<kStudent>* student;
  const Bits<kTeacher>* teacher;

  Logits(const Args& args, u32 row, u32 first)
      : student(args.student.logits.at<Bits<kStudent>, false>(row, first)),
        teacher(args.teacher.logits.at<Bits<kTeacher>, false>(row, first)) {}
};

// Sums are made in blocks of columns, and then added.
class Block {
 public:
  static constexpr u32 kCols = 1024;

  Block(const Args& args, u32 row, u32 first) : count_(min(kCols, args.cols - first)) {
    const Logits logits(args, row, first);
    for (int i = 0; i < count_; ++i) {
      const Pair y =
          scores_of(args, widen<kStudent>(logits.student[i]), widen<kTeacher>(logits.teacher[i]));
      student_[i] = y.student, teacher_[i] = y.teacher;
    }
  }

  Pair max(Pair least) const {
    return {max(student_, least.student), max(teacher_, least.teacher)};
  }

  Moments moments(const Args& args, Pair max) const {
    float student[kCols], teacher[kCols], cross[kCols], q_log_q[kCols];
    for (int i = 0; i < count_; ++i) {
      Moments each{max};
      each.add(args, {student_[i], teacher_[i]});
      student[i] = each.mass.student, teacher[i] = each.mass.teacher;
      cross[i] = each.cross, q_log_q[i] = each.q_log_q;
    }
    return {max, {sum(student), sum(teacher)}, sum(cross), sum(q_log_q)};
  }

  Terms terms(const Args& args, Pair max, Pair norm) const {
    float mean[kCols], rest[kCols];
    for (int i = 0; i < count_; ++i) {
      Terms each{};
      each.add(args, {student_[i], teacher_[i]}, max, norm);
      mean[i] = each.mean, rest[i] = each.rest;
    }
    return {sum(mean), sum(rest)};
  }

 private:
  float max(const float* scores, float most) const {
#pragma omp simd reduction(max : most)
    for (int i = 0; i < count_; ++i) most = cake::max(most, scores[i]);
    return most;
  }

  // One copy of its loops serves every sum, which shortens the build.
  __attribute__((noinline)) float sum(float* terms) const { return sum_pairwise(terms, count_); }

  const int count_;
  float student_[kCols], teacher_[kCols];
};

void forward(const Args& args, u32 row) {
  if (args.is_masked(row)) return write_masked(args, row);
  Moments moments = Moments::of_nothing();
  for (u32 first = 0; first < args.cols; first += Block::kCols) {
    const Block block(args, row, first);
    moments = moments.below(args, block.max(moments.max));
    moments.add(block.moments(args, moments.max));
  }
  Terms terms{};
  if constexpr (has_second_pass(kKind)) {
    const Pair norm = moments.norm();
    for (u32 first = 0; first < args.cols; first += Block::kCols)
      terms.add(Block(args, row, first).terms(args, moments.max, norm));
  }
  write_results(args, row, moments, terms);
}

// The gradient may replace the student's logits.
void backward(const Args args, u32 row) {
  auto* const to = args.grad.at<Bits<kStudent>, false>(row, 0);
  if (args.is_masked(row)) {
    memset(to, 0, args.cols * sizeof *to);
    return;
  }
  const Logits logits(args, row, 0);
  const Gradient gradient(args, row);
#pragma omp simd
  for (size_t i = 0; i < args.cols; ++i) {
    to[i] = narrow<kStudent>(
        gradient(widen<kStudent>(logits.student[i]), widen<kTeacher>(logits.teacher[i])));
  }
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const bool use_threads = may_use_threads && i64(args.rows) * args.cols >= kLeastParallelElements;
  parallel_for(args.rows, use_threads,
               [&](i64 row) { config::backward ? backward(args, row) : forward(args, row); });
}

}  // namespace cake::divergence
