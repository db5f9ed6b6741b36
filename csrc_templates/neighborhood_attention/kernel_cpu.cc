// Neighborhood attention and its gradients on the CPU, a query or a key at a time.
#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "config.h"
#include "neighborhood_attention/problem.h"

namespace cake::neighborhood_attention {
namespace {

constexpr Dtype kDtype = dtype_named(config::dtype);
using Element = Bits<kDtype>;
using Math = CpuMath<kDtype>;

class HeadAttention {
 public:
  HeadAttention(const Args& args, u32 batch, u32 head) : args_(args), batch_(batch), head_(head) {}

  void attend(const Window& window) const {
    Softmax softmax{kLowest};
    float out[kMaxCols]{};
    for_each_neighbour(window, [&](u32 key, int) {
      const auto [rescale, exp] = add_score(softmax, score(window.position, key));
      const Element* const v = row(args_.v, key);
      for (int i = 0; i < cols_; ++i)
        out[i] = fused_multiply_add(exp, widen<kDtype>(v[i]), out[i] * rescale);
    });
    for (int i = 0; i < cols_; ++i) out[i] /= softmax.exp_sum;
    store(row(args_.out, window.position), out);
  }

  void differentiate_query(u32 slot, const Window& window) const {
    const u32 query = window.position;
    Softmax softmax{kLowest};
    float delta = 0, q_grad[kMaxCols]{};
    for_each_neighbour(window, [&](u32 key, int) {
      const auto [rescale, exp] = add_score(softmax, score(query, key));
      delta = fused_multiply_add(delta, rescale, exp * probability_grad(query, key));
    });
    stats_[slot] = {softmax.max, 1 / softmax.exp_sum, delta / softmax.exp_sum};
    for_each_neighbour(window, [&](u32 key, int) {
      add(q_grad, weights(stats_[slot], query, key).product_grad, row(args_.k, key));
    });
    store(row(args_.q_grad, query), q_grad);
  }

  void differentiate_key(u32 slot, const Window& window) const {
    const u32 key = window.position;
    float k_grad[kMaxCols]{}, v_grad[kMaxCols]{};
    for_each_neighbour(window, [&](u32 query, int offset) {
      const auto [probability, product_grad] = weights(stats_[slot + offset], query, key);
      add(k_grad, product_grad, row(args_.q, query));
      add(v_grad, probability, row(args_.out, query));
    });
    store(row(args_.k_grad, key), k_grad);
    store(row(args_.v_grad, key), v_grad);
  }

 private:
  struct Factors {
    float rescale, exp;  // of a sum over the earlier keys, and of this key
  };

  static Factors add_score(Softmax& softmax, float score) {
    const float new_max = max(softmax.max, score);
    const float rescale = new_max == softmax.max ? 1 : Math::exp(softmax.max - new_max);
    const float exp = Math::exp(score - new_max);
    softmax = {new_max, fused_multiply_add(softmax.exp_sum, rescale, exp)};
    return {rescale, exp};
  }

  // Calls `body(position, offset)`, with the offset in slots from the window's own.
  template <class Body>
  void for_each_neighbour(const Window& window, Body body) const {
    for (u32 i = 0; i < window.count; ++i)
      body(window.first + i * args_.band.dilation, i - window.before);
  }

  Element* row(const Heads& heads, u32 position) const {
    return reinterpret_cast<Element*>(heads.head(batch_, head_) + position * heads.row_stride);
  }

  float dot(const Element* a, const Element* b) const {
    constexpr int kSums = 16;
    float sums[kSums]{};
    int first = 0;
    const auto add_products = [&](int count) {
#pragma omp simd
      for (int i = 0; i < count; ++i)
        sums[i] += widen<kDtype>(a[first + i]) * widen<kDtype>(b[first + i]);
    };
    for (; first + kSums <= cols_; first += kSums) add_products(kSums);
    add_products(cols_ - first);
    return sum_pairwise(sums, kSums);
  }

  float score(u32 query, u32 key) const {
    return dot(row(args_.q, query), row(args_.k, key)) * args_.scale;
  }
  float probability_grad(u32 query, u32 key) const {
    return dot(row(args_.out, query), row(args_.v, key));
  }
  Weights weights(const QueryStats& stats, u32 query, u32 key) const {
    return stats.weights<Math>(score(query, key), probability_grad(query, key), args_.scale);
  }

  void add(float* sum, float weight, const Element* x) const {
    for (int i = 0; i < cols_; ++i)
      sum[i] = fused_multiply_add(weight, widen<kDtype>(x[i]), sum[i]);
  }
  void store(Element* to, const float* values) const {
    for (int i = 0; i < cols_; ++i) to[i] = narrow<kDtype>(values[i]);
  }

  const Args& args_;
  const u32 batch_, head_;
  const int cols_ = args_.cols;
  QueryStats* const stats_ = config::backward ? args_.stats_of(batch_, head_) : nullptr;
};

// Calls `body(head, slot, window)` for every position.
template <class Body>
void for_each_slot(const Args& args, bool may_use_threads, Body body) {
  const i64 slots = args.band.slots(), count = slots * args.batch * args.heads;
  parallel_for(count, may_use_threads && count * args.cols >= kLeastParallelElements, [&](i64 i) {
    const u32 head = i / slots, slot = i % slots;
    const Window window = args.band.window_of(slot);
    if (window.exists)
      body(HeadAttention(args, head / args.heads, head % args.heads), slot, window);
  });
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  if constexpr (config::backward) {
    for_each_slot(args, may_use_threads, [](const HeadAttention& head, u32 slot, Window window) {
      head.differentiate_query(slot, window);
    });
    for_each_slot(args, may_use_threads, [](const HeadAttention& head, u32 slot, Window window) {
      head.differentiate_key(slot, window);
    });
  } else {
    for_each_slot(args, may_use_threads,
                  [](const HeadAttention& head, u32, Window window) { head.attend(window); });
  }
}

}  // namespace cake::neighborhood_attention
