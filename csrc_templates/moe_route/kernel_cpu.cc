// Routing on the CPU, with a task for each token.
#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "moe_route/token.h"

namespace cake::moe_route {
namespace {

struct OneThread {
  template <class Body>
  static CAKE_INLINE void for_each(u32 count, Body body) {
    for (u32 i = 0; i < count; ++i) body(i);
  }

  template <class Term>
  static CAKE_INLINE float sum(u32 count, Term term) {
    double total = 0;
    for_each(count, [&](u32 i) { total += term(i); });
    return total;
  }

  template <class Key>
  static CAKE_INLINE u32 max(u32 count, Key key) {
    u32 largest = 0;
    for_each(count, [&](u32 i) { largest = cake::max(largest, key(i)); });
    return largest;
  }

  static CAKE_INLINE void choose(u32 count, u32* keys, u32 wanted, u32* chosen) {
    for_each(wanted, [&](u32 k) {
      u32 best = 0;
      for_each(count, [&](u32 i) { best = keys[i] > keys[best] ? i : best; });
      chosen[k] = best, keys[best] = 0;
    });
  }
};

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const bool is_large = i64(args.tokens) * args.experts >= kLeastParallelElements;
  parallel_for(args.tokens, may_use_threads && is_large, [&](i64 index) {
    static thread_local u32 scratch[3 * kMaxExperts];
    const Token<OneThread, CpuMath<kDtype>> token(args, index, scratch);
    config::backward ? token.differentiate() : token.route();
  });
}

}  // namespace cake::moe_route
