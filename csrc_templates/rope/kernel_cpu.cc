// RoPE on the CPU, with a fixed share of one tensor's heads for each task.
#include "common/formats/encoders_cpu.h"
#include "common/rows/sums_cpu.h"
#include "rope/head.h"

namespace cake::rope {
namespace {

constexpr u32 kTasks = 256;

struct OneThread {
  template <class Body>
  static CAKE_INLINE void for_each(int first, int end, Body body) {
#pragma GCC ivdep
    for (int i = first; i < end; ++i) body(i);
  }

  template <class Left, class Right>
  static CAKE_INLINE float sum_products(u32 cols, Left left, Right right) {
    return cake::sum_products(cols, left, right);
  }

  static CAKE_INLINE u8 encode(Element value, float scale) {
    u8 code;
    CpuEncoder<kCacheFormat, kDtype>(scale).write(&value, 1, &code);
    return code;
  }
};

void run_task(const Args& args, u32 task) {
  const int which = args.stream_of(kForm, task);
  const Stream& stream = args.stream[which];
  float* const part = args.workspace ? args.workspace + u64(task) * args.cols : nullptr;
  if (part) memset(part, 0, args.cols * sizeof(float));
  const u64 heads = u64(args.tokens) * stream.heads, share = task - stream.first_cta;
  for (u32 i = share * heads / stream.ctas; i < (share + 1) * heads / stream.ctas; ++i) {
    Head<OneThread> head(args, which, i / stream.heads, i % stream.heads);
    kForm.differentiates_norm() ? head.differentiate(part) : head.rotate();
  }
}

}  // namespace

CAKE_CPU_KERNEL(const Args& given, bool may_use_threads) {
  Args args = given;
  const i64 heads = i64(args.tokens) * (args.stream[kQ].heads + args.stream[kK].heads);
  const bool use_threads = may_use_threads && heads * args.cols >= kLeastParallelElements;
  const u32 tasks = args.workspace ? args.partials : use_threads ? kTasks : 2;
  args.share_ctas(tasks);
  args.stream[kV].first_cta = tasks;
  args.stream[kV].ctas = config::caches ? args.stream[kK].ctas : 0;
  parallel_for(tasks + args.stream[kV].ctas, use_threads, [&](i64 task) { run_task(args, task); });
  if (args.workspace) add_partial_sums<kWeightDtype>(args.partial_sums(), use_threads);
}

}  // namespace cake::rope
