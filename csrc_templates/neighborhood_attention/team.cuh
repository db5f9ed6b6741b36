// What a team of lanes does for one query or one key. It goes along the window in steps of eight
// neighbours. Their dot products are one reduce-scatter, which leaves each lane the score of one,
// so that a step costs a lane one exponential. The whole warp must call these.
#pragma once

#include "common/gpu_math.cuh"
#include "common/rows/tile_sums.cuh"
#include "neighborhood_attention/rows.cuh"

namespace cake::neighborhood_attention {

using Math = GpuMath<kDtype>;
using StepLanes = Lanes<kStepRows>;

// The neighbours from number `first`. Those beyond the window repeat its last, with no weight.
struct Step {
  const Band& band;
  const Window& window;
  u32 first;

  // Whether this lane has a neighbour, and how many slots that is from the window's own.
  CAKE_DEVICE bool has_own() const { return own() < window.count; }
  CAKE_DEVICE int own_offset() const { return own() - window.before; }

  // Of `row` with this lane's neighbour.
  template <class Rows>
  CAKE_DEVICE float dot(const Row& row, const Rows& neighbours) const {
    float terms[kStepRows]{};
    for_each<Rows::kRowsInFlight>(
        [&](int i, u32 position) { terms[i] = row.dot(neighbours.load(position)); });
    float sum = Sums::of_terms(terms);
    if (blockDim.x > kStepRows) sum += __shfl_xor_sync(~0u, sum, kStepRows);
    if (blockDim.x > 2 * kStepRows) sum += __shfl_xor_sync(~0u, sum, 2 * kStepRows);
    return sum;
  }

  // Adds every neighbour to `sum`, times the weight that its lane gives.
  template <class Rows>
  CAKE_DEVICE void add(Row& sum, float weight, const Rows& neighbours) const {
    weight = has_own() ? weight : 0;
    for_each<Rows::kRowsInFlight>([&](int i, u32 position) {
      sum.add(Sums::from_row(i, weight), neighbours.load(position));
    });
  }

 private:
  using Sums = TileSums<kStepRows, kStepRows>;

  CAKE_DEVICE u32 own() const { return first + threadIdx.x % kStepRows; }

  template <int kInFlight, class Body>
  CAKE_DEVICE void for_each(Body body) const {
#pragma unroll
    for (int i = 0; i < kStepRows; ++i) {
      if (i > 0 && i % kInFlight == 0 && first + i >= band.longest_window()) break;
      body(i, min(window.first + (first + i) * band.dilation, window.last));
    }
  }
};

// An online softmax whose lanes share the maximum, and each keep their own part of the sum.
struct StepSoftmax : Softmax {
  float rescale;  // takes a sum of the earlier steps to the present maximum

  // Returns the exponential of this lane's score.
  CAKE_DEVICE float add(const Step& step, float score) {
    float new_max = step.has_own() ? fmaxf(max, score) : max;
    StepLanes::reduce([](float a, float b) { return fmaxf(a, b); }, new_max);
    const float exp = step.has_own() ? Math::exp(score - new_max) : 0;
    rescale = Math::exp(max - new_max);
    max = new_max, exp_sum = fused_multiply_add(exp_sum, rescale, exp);
    return exp;
  }
};

template <Fit kFit, int kInFlight>
class HeadAttention {
 public:
  CAKE_DEVICE HeadAttention(const Args& args, u32 batch, u32 head)
      : args_(args), batch_(batch), head_(head) {}

  CAKE_DEVICE void attend(const Window& window) const {
    const Row q = q_.load_padded(window.position);
    StepSoftmax softmax{{kLowest}};
    Row out{};
    for_each_step(window, [&](const Step& step) {
      const float exp = softmax.add(step, step.dot(q, k_) * args_.scale);
      out.scale(softmax.rescale);
      step.add(out, exp, v_);
    });
    out.scale(ptx::reciprocal_approx(StepLanes::sum(softmax.exp_sum)));
    out_.store(window, out);
  }

  // The softmax is found again, so forward saves nothing, and `delta` owes nothing to the rounded
  // result. `record(step, weights)` is given the weights of each lane's key.
  template <class Record>
  CAKE_DEVICE QueryStats differentiate_query(const Window& window, Record record) const {
    const Row q = q_.load_padded(window.position), out_grad = out_.load_padded(window.position);
    float score, probability_grad, delta = 0;
    const auto multiply = [&](const Step& step) {
      score = step.dot(q, k_) * args_.scale, probability_grad = step.dot(out_grad, v_);
    };

    StepSoftmax softmax{{kLowest}};
    for_each_step(window, [&](const Step& step) {
      multiply(step);
      const float exp = softmax.add(step, score);
      delta = fused_multiply_add(delta, softmax.rescale, exp * probability_grad);
    });
    StepLanes::reduce(Plus(), softmax.exp_sum, delta);
    const float inverse_sum = ptx::reciprocal_approx(softmax.exp_sum);
    const QueryStats stats{softmax.max, inverse_sum, delta * inverse_sum};

    Row q_grad{};
    for_each_step(window, [&](const Step& step) {
      if (args_.band.longest_window() > kStepRows) multiply(step);
      const Weights weights = stats.weights<Math>(score, probability_grad, args_.scale);
      record(step, weights);
      step.add(q_grad, weights.product_grad, k_);
    });
    rows(args_.q_grad).store(window, q_grad);
    return stats;
  }

  // `weights_of(step)` gives the weights of this lane's query.
  template <class WeightsOf>
  CAKE_DEVICE void differentiate_key(const Window& window, WeightsOf weights_of) const {
    Row k_grad{}, v_grad{};
    for_each_step(window, [&](const Step& step) {
      const Weights weights = weights_of(step);
      step.add(k_grad, weights.product_grad, q_);
      step.add(v_grad, weights.probability, out_);
    });
    rows(args_.k_grad).store(window, k_grad);
    rows(args_.v_grad).store(window, v_grad);
  }

  // Those weights, from the query's `stats`.
  CAKE_DEVICE Weights recompute_weights(const Step& step, const QueryStats& stats) const {
    const float score = step.dot(k_.load_padded(step.window.position), q_) * args_.scale;
    const float probability_grad = step.dot(v_.load_padded(step.window.position), out_);
    return stats.weights<Math>(score, probability_grad, args_.scale);
  }

  CAKE_DEVICE void prefetch(const Window& window) const {
    const u32 position = window.position;
    q_.prefetch(position), k_.prefetch(position), v_.prefetch(position);
    if (config::backward) out_.prefetch(position);
  }

  CAKE_DEVICE QueryStats* stats() const { return args_.stats_of(batch_, head_); }

 private:
  CAKE_DEVICE HeadRows<kFit, kInFlight> rows(const Heads& heads) const {
    return {heads, batch_, head_, args_.cols};
  }

  template <class Body>
  CAKE_DEVICE void for_each_step(const Window& window, Body body) const {
    u32 first = 0;
#pragma unroll 1
    do {
      body(Step{args_.band, window, first});
    } while ((first += kStepRows) < args_.band.longest_window());
  }

  const Args& args_;
  const u32 batch_, head_;
  const HeadRows<kFit, kInFlight> q_ = rows(args_.q), k_ = rows(args_.k), v_ = rows(args_.v);
  const HeadRows<kFit, kInFlight> out_ = rows(args_.out);
};

}  // namespace cake::neighborhood_attention
