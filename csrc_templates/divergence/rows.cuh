// How threads go along a student's row and its teacher's together: in runs that are aligned in the
// student's, and the few columns at either end singly.
#pragma once

#include "common/global_memory.cuh"
#include "divergence/formulas.h"

namespace cake::divergence {

constexpr int kThreads = config::threads, kLoads = config::loads, kBatchRuns = kThreads * kLoads;
constexpr int kRunCols = run_cols(kStudent, kTeacher);
using StudentRun = Run<kStudent, kRunCols>;
using TeacherRun = Run<kTeacher, kRunCols>;

// The runs from `first` up to `end`.
struct Span {
  u32 first, end;
  bool has_ends;  // the columns in no run come with it

  CAKE_DEVICE u32 batches() const { return ceil_div(end - first, kBatchRuns); }

  // This thread's i-th run of a batch. It may lie past the end.
  CAKE_DEVICE u32 run(u32 batch, int i) const {
    return first + batch * kBatchRuns + i * kThreads + threadIdx.x;
  }
};

// What a thread loads at once.
struct Batch {
  StudentRun student[kLoads];
  TeacherRun teacher[kLoads];

  // Calls `body(scores)` for each column of the i-th run.
  template <class Body>
  CAKE_DEVICE void for_each_column(const Args& args, int i, Body body) const {
#pragma unroll
    for (int j = 0; j < kRunCols / 2; ++j) {
      const FloatPair s = student[i].pair(j), t = teacher[i].pair(j);
      body(scores_of(args, s.low, t.low));
      body(scores_of(args, s.high, t.high));
    }
  }
};

// A CTA's batch in shared memory. A thread takes back what it put there, so it needs no barrier.
struct KeptBatch {
  StudentRun student[kLoads][kThreads];
  TeacherRun teacher[kLoads][kThreads];

  CAKE_DEVICE void put(const Batch& batch) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      student[i][threadIdx.x] = batch.student[i], teacher[i][threadIdx.x] = batch.teacher[i];
  }

  CAKE_DEVICE Batch take() const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      batch.student[i] = student[i][threadIdx.x], batch.teacher[i] = teacher[i][threadIdx.x];
    return batch;
  }
};

class Rows {
 public:
  CAKE_DEVICE Rows(const Args& args, u32 row)
      : student_(args.student.logits.at<Bits<kStudent>, false>(row, 0)),
        teacher_(args.teacher.logits.at<Bits<kTeacher>, false>(row, 0)),
        grad_(args.grad.at<Bits<kStudent>, false>(row, 0)),
        head_(min<u32>(-u64(student_) % sizeof(StudentRun) / sizeof *student_, args.cols)),
        runs_((args.cols - head_) / kRunCols),
        ends_(args.cols - runs_ * kRunCols) {}

  // One of `count` equal parts of the runs.
  CAKE_DEVICE Span slice(u32 index, u32 count) const {
    const u32 each = ceil_div(runs_, count);
    return {min(index * each, runs_), min((index + 1) * each, runs_), index == 0};
  }

  // Calls `body(col, student's logit, teacher's logit)` in one thread for each column in no run.
  template <class Body>
  CAKE_DEVICE void for_each_end(Body body) const {
    if (threadIdx.x >= ends_) return;
    const u32 col = end_col();
    body(col, widen<kStudent>(student_[col]), widen<kTeacher>(teacher_[col]));
  }

  // Threads past the end read the span's last run again. The teacher's row may be aligned
  // otherwise.
  CAKE_DEVICE Batch load(Span span, u32 index, ptx::CachePolicy<true> policy) const {
    return u64(teacher_ + head_) % sizeof(TeacherRun) == 0
               ? load_with<Memory>(span, index, policy)
               : load_with<SpreadMemory<1, kAccess>>(span, index, policy);
  }

  // Asks the L2 for a span's first batches, all at once.
  CAKE_DEVICE void prefetch(Span span, u32 batches) const {
    const u32 cols = min(span.end - span.first, batches * kBatchRuns) * kRunCols;
    prefetch(student_ + first_col(span.first), cols);
    prefetch(teacher_ + first_col(span.first), cols);
  }

  CAKE_DEVICE void write(u32 col, float value) const { grad_[col] = narrow<kStudent>(value); }

  CAKE_DEVICE void zero_ends() const {
    if (threadIdx.x < ends_) write(end_col(), 0);
  }

  CAKE_DEVICE void write_run(u32 run, StudentRun values) const {
    u8* const to = reinterpret_cast<u8*>(grad_ + first_col(run));
    if (u64(grad_ + head_) % sizeof values == 0) {
      Memory::store(to, values, sizeof values);
    } else {
      SpreadMemory<1>::store(to, values, sizeof values);
    }
  }

 private:
  // The gradient may replace the student's logits.
  static constexpr Access kAccess = config::backward ? Access::kReadWrite : Access::kReadOnly;
  using Memory = GlobalMemory<Fit::kAligned, kAccess>;

  CAKE_DEVICE u32 first_col(u32 run) const { return head_ + run * kRunCols; }
  CAKE_DEVICE u32 end_col() const {
    return threadIdx.x < head_ ? threadIdx.x : threadIdx.x + runs_ * kRunCols;
  }

  template <class TeacherMemory>
  CAKE_DEVICE Batch load_with(Span span, u32 index, ptx::CachePolicy<true> policy) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 col = first_col(min(span.run(index, i), span.end - 1));
      batch.student[i] = Memory::load<kStudent, kRunCols>(student_ + col, kRunCols, policy);
      batch.teacher[i] =
          TeacherMemory::template load<kTeacher, kRunCols>(teacher_ + col, kRunCols, policy);
    }
    return batch;
  }

  template <class Element>
  static CAKE_DEVICE void prefetch(const Element* values, u32 count) {
    const u64 start = round_up(u64(values), 16), end = u64(values + count) / 16 * 16;
    if (start < end)
      ptx::prefetch_to_l2(reinterpret_cast<void*>(start), end - start, ptx::evict_first_if(false));
  }

  const Bits<kStudent>* const student_;
  const Bits<kTeacher>* const teacher_;
  Bits<kStudent>* const grad_;
  const u32 head_, runs_, ends_;
};

}  // namespace cake::divergence
