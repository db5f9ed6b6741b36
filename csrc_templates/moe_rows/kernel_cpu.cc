// The same on the CPU, with a task for each row that is written.
#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "config.h"
#include "moe_rows/problem.h"

namespace cake::moe_rows {
namespace {

constexpr Stage kStage = stage_named(config::stage);
constexpr Dtype kDtype = dtype_named(config::dtype);
using Element = Bits<kDtype>;

void sort(const Args& args) {
  static thread_local u32 next[kMaxExperts + 2];  // each bin's next row
  memset(next, 0, (args.bins() + 1) * sizeof(u32));
  for (u32 slot = 0; slot < args.count; ++slot) ++next[args.bin_of(slot) + 1];
  for (u32 e = 0; e < args.experts; ++e) args.ends[e] = next[e + 1] += next[e];
  args.ends[args.experts] = 0;
  for (u32 slot = 0; slot < args.count; ++slot) {
    const u32 row = next[args.bin_of(slot)]++;
    args.rows[slot] = row, args.slots[row] = slot;
  }
}

const Element* source(const Args& args, u32 row) {
  return static_cast<const Element*>(args.from) + u64(row) * args.cols;
}
Element* target(const Args& args, u32 row) {
  return static_cast<Element*>(args.to) + u64(row) * args.cols;
}

// `terms(add)` calls `add(row, weight)` for each term of the sum, in order.
template <class Terms>
void write_sum(const Args& args, u32 to, Terms terms) {
  constexpr u32 kCols = 1024;
  for (u32 left = 0; left < args.cols; left += kCols) {
    const u32 cols = min(kCols, args.cols - left);
    float sums[kCols] = {};
    terms([&](u32 row, float weight) {
      const Element* const values = source(args, row) + left;
      for (u32 i = 0; i < cols; ++i)
        sums[i] = fused_multiply_add(widen<kDtype>(values[i]), weight, sums[i]);
    });
    for (u32 i = 0; i < cols; ++i) target(args, to)[left + i] = narrow<kDtype>(sums[i]);
  }
}

void gather(const Args& args, u32 token) {
  for (u32 slot = token * args.top_k; slot < (token + 1) * args.top_k; ++slot) {
    const u32 row = min<u32>(args.rows[slot], args.count - 1);
    memcpy(target(args, row), source(args, token), args.cols * sizeof(Element));
  }
}

void combine(const Args& args, u32 token) {
  write_sum(args, token, [&](auto add) {
    for (u32 slot = token * args.top_k; slot < (token + 1) * args.top_k; ++slot) {
      if (const u32 row = args.rows[slot]; row < args.end_of(args.experts - 1))
        add(row, args.weights ? args.weights[slot] : 1);
    }
  });
}

void sum_expert(const Args& args, u32 expert) {
  write_sum(args, expert, [&](auto add) {
    for (u32 row = args.start_of(expert); row < args.end_of(expert); ++row) {
      const u32 slot = args.slot_of(row);
      args.weights ? add(args.per_token.divide(slot), args.weights[slot]) : add(row, 1);
    }
  });
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  if (kStage == Stage::kSort) return sort(args);
  const bool is_large = i64(args.count) * args.cols >= kLeastParallelElements;
  const u32 tasks = kStage == Stage::kSumExperts ? args.experts : args.tokens;
  parallel_for(tasks, may_use_threads && is_large, [&](i64 i) {
    if (kStage == Stage::kGather) gather(args, i);
    if (kStage == Stage::kCombine) combine(args, i);
    if (kStage == Stage::kSumExperts) sum_expert(args, i);
  });
}

}  // namespace cake::moe_rows
