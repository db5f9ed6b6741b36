// Backward. Each team stays for its share of the rows, and keeps its part of the gradients of the
// weight and the bias in registers. A second kernel adds the parts in a fixed order.
#pragma once

#include "rms_norm/team.cuh"

namespace cake::rms_norm {

template <class Owner, Fit kFit, bool kNested>
class Backward {
  using Row = rms_norm::Row<Owner, kFit, kNested>;

 public:
  CAKE_DEVICE Backward(const Args& args, Place place) : args_(args), place_(place) {}

  CAKE_DEVICE void run() {
    if constexpr (kClustered) Exchange::open();
    for (u32 step = kHeld; has_parts_ && own_.has(step); ++step) store_parts(step, {});
    if (config::row_ahead) load({args_, team_}, next_);
    if constexpr (kClustered) Exchange::wait_until_open();
#pragma unroll 1
    for (u32 first = place_.index * blockDim.y; first < args_.rows; first += teams_) {
      run_row({args_, first + threadIdx.y});
    }
    if (!has_parts_) return;
    if (blockDim.y > 1) return add_teams();
#pragma unroll
    for (int step = 0; step < kHeld; ++step) store_parts(step, parts_[step]);
  }

 private:
  static constexpr bool kClustered = Owner::kCtas > 1;
  static constexpr int kVectors = kForm.vectors();
  // The sum's gradient is loaded with the rest, where there are registers for it.
  static constexpr bool kHoldsOther =
      kGated || (config::adds && kHeld <= 2 && !((kNested || kClustered) && kVectors > 1));

  using Exchange = ClusterExchange<2>;
  using Part = Run<Dtype::kFp32, kChunkCols>;
  struct Inputs {
    Chunk x, grad, other;
  };
  struct Parts {
    Part of[max(kVectors, 1)];
  };
  struct Held {
    Inputs chunks[kHeld];
    Run<kDtype, 4> first;  // of the row; see `sum_terms`
  };
  // Of a row's deviations from some center, and of the gradient behind the weight.
  enum Sum { kSquares, kProducts, kDeviations, kGrads };
  static constexpr int kSums = kForm.centers() ? 4 : 2;
  struct alignas(4 * kSums) Sums {
    float of[kSums];
  };

  CAKE_DEVICE void run_row(const Row row) {
    Held held = next_;
    config::row_ahead ? load({args_, row.index() + teams_}, next_) : load(row, held);

    const Step::RowTerms terms = sum_terms(row, held);
    if (row.index() >= args_.rows) return;
#pragma unroll
    for (int step = 0; step < kHeld; ++step)
      finish(row, step, held.chunks[step], terms, parts_[step]);
#pragma unroll 1
    for (u32 step = kHeld; row.has(step); ++step) {
      Parts parts = has_parts_ ? load_parts(step) : Parts{};
      finish(row, step, load(row, step), terms, parts);
      if (has_parts_) store_parts(step, parts);
    }
  }

  CAKE_DEVICE Inputs load(const Row& row, u32 step) const {
    return {row.load(args_.x, step), row.load(args_.grad, step),
            kHoldsOther ? row.load(args_.other, step) : Chunk{}};
  }

  CAKE_DEVICE void load(const Row& row, Held& into) const {
#pragma unroll
    for (int step = 0; step < kHeld; ++step) into.chunks[step] = load(row, step);
    if constexpr (kForm.centers()) into.first = row.template load_start<4>(args_.x);
  }

  // LayerNorm sums about the mean of the row's first values, and then moves the sums to its true
  // mean. Outliers there cost the variance up to log2(cols) - 2 bits, which BF16 does not show up
  // to 2^16 columns. Any other row is summed again, about the mean that was found.
  CAKE_DEVICE Step::RowTerms sum_terms(const Row& row, Held& held) {
    const float cols = args_.cols;
    if constexpr (!kForm.centers()) {
      const Sums sums = sum_row(row, held, {});
      const float inverse = Step::inverse_rms(args_, sums.of[kSquares]);
      return {{}, inverse, 0, sums.of[kProducts] * inverse * inverse / cols};
    } else {
      const FloatPair first = Step::plus(held.first.pair(0), held.first.pair(1));
      const float per_col = 1.0f / cols;
      float guess = (first.low + first.high) * (1.0f / min(args_.cols, 4u));
      Sums sums{};
#pragma unroll 1
      for (int left = kDtype == Dtype::kBf16 && args_.cols <= 1 << 16 ? 1 : 2; left > 0; --left) {
        guess += sums.of[kDeviations] * per_col;
        sums = sum_row(row, held, {guess});
      }
      const float shift = sums.of[kDeviations] * per_col;
      const float squares = sums.of[kSquares] - shift * sums.of[kDeviations];
      const float products = sums.of[kProducts] - shift * sums.of[kGrads];
      const float inverse = Step::inverse_rms(args_, squares < 0 ? 0 : squares);
      const Center center = kForm.corrects_mean() ? Center{guess, shift} : Center{guess + shift};
      return {center, inverse, sums.of[kGrads] * per_col, products * inverse * inverse * per_col};
    }
  }

  CAKE_DEVICE Sums sum_row(const Row& row, Held& held, Center center) {
    Sums sums{};
    const auto add_chunk = [&](u32 step, const Inputs& in) {
      const auto weight = load_vector<kHasWeight>(args_.weight, row, step);
      FloatPair terms[4];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const FloatPair other = in.other.pair(i), input = Step::input(in.x.pair(i), other);
        const FloatPair x = deviation<kFit>(input, center, row.room(step), i);
        const FloatPair grad =
            Step::weighted(args_, Step::before_gate(in.grad.pair(i), other), weight.pair(i));
        terms[kSquares] = fused_multiply_add(x, x, terms[kSquares]);
        terms[kProducts] = fused_multiply_add(x, grad, terms[kProducts]);
        terms[kDeviations] = Step::plus(x, terms[kDeviations]);
        terms[kGrads] = Step::plus(grad, terms[kGrads]);
      }
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums.of[i] += terms[i].low + terms[i].high;
    };
#pragma unroll
    for (int step = 0; step < kHeld; ++step) add_chunk(step, held.chunks[step]);
#pragma unroll 1
    for (u32 step = kHeld; row.has(step); ++step) add_chunk(step, load(row, step));
    sums = reduce(sums, round_++);
#pragma unroll
    for (int step = 0; (kNested || kForm.kind != Kind::kRms) && step < kHeld; ++step) {
      forget(held.chunks[step].x);
      forget(held.chunks[step].grad);
    }
    return sums;
  }

  // Rounds alternate between two sets of slots, so that one barrier each is enough.
  static CAKE_DEVICE Sums reduce(Sums sums, u32 round) {
    __shared__ Sums per_warp[2][Owner::kCtas * kWarpSize];
    Sums* const slots = per_warp[round % 2];
    const auto across = [](auto lanes, Sums own) {
#pragma unroll
      for (float& sum : own.of) sum = lanes.sum(sum);
      return own;
    };
    if constexpr (!kClustered) {
      return row_reduce<Team>(sums, {}, slots, across);
    } else {
      const u32 lane = threadIdx.x % kWarpSize, warps = Owner::kCtas * blockDim.x / kWarpSize;
      sums = across(Lanes<>(), sums);
      if (lane < Owner::kCtas)
        Exchange::post(round, lane, slots[Owner::thread() / kWarpSize].of, sums.of);
      Exchange::collect(round, kSums * warps);
      sums = {};
#pragma unroll
      for (u32 first = 0; first < Owner::kCtas * config::row_threads / kWarpSize;
           first += kWarpSize) {
        const Sums each = first + lane < warps ? slots[first + lane] : Sums{};
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums.of[i] += each.of[i];
      }
      return across(Lanes<>(), sums);
    }
  }

  CAKE_DEVICE void finish(const Row& row, u32 step, const Inputs& in, const Step::RowTerms& terms,
                          Parts& parts) const {
    const auto weight = load_vector<kHasWeight>(args_.weight, row, step);
    const Chunk other = kHasOther && !kHoldsOther ? row.load(args_.other, step) : in.other;
    Part &weight_part = parts.of[0], &bias_part = parts.of[kHasBias ? kVectors - 1 : 0];
    Chunk x_grad, gate_grad;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const auto found = Step::gradients(args_, terms, in.x.pair(i), other.pair(i), weight.pair(i),
                                         in.grad.pair(i));
      x_grad.set_pair(i, found.x);
      gate_grad.set_pair(i, found.gate);
      const FloatPair grad = Step::before_gate(in.grad.pair(i), other.pair(i));
      if (kHasWeight)
        weight_part.set_pair(i, fused_multiply_add(grad, found.weight_factor, weight_part.pair(i)));
      if (kHasBias) bias_part.set_pair(i, Step::plus(grad, bias_part.pair(i)));
    }
    row.template store<Element>(args_.out, step, x_grad);
    if constexpr (kGated) row.template store<Element>(args_.other_out, step, gate_grad);
  }

  // Only what a very wide row does not hold in registers is read back, and by the same thread.
  CAKE_DEVICE Parts load_parts(u32 step) const {
    Parts parts{};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kChunkCols; ++i) {
        if (i < own_.room(step)) parts.of[v].word[i] = bits_of(partials(v)[own_.col(step) + i]);
      }
    }
    return parts;
  }

  CAKE_DEVICE void store_parts(u32 step, Parts parts) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      own_.template store<float>({partials(v), 0}, step, parts.of[v]);
  }

  // Teams that share a CTA hold their whole rows.
  CAKE_DEVICE void add_teams() const {
    extern __shared__ Part per_team[];
    const u32 chunks = ceil_div(args_.cols, kChunkCols);
    const float* const parts = reinterpret_cast<const float*>(per_team);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (v > 0) __syncthreads();
#pragma unroll
      for (int step = 0; step < kHeld; ++step) {
        if (own_.room(step) > 0)
          per_team[threadIdx.y * chunks + own_.col(step) / kChunkCols] = parts_[step].of[v];
      }
      __syncthreads();
      for (u32 col = threadIdx.y * blockDim.x + threadIdx.x; col < args_.cols;
           col += blockDim.x * blockDim.y) {
        float sum = 0;
#pragma unroll 4
        for (u32 team = 0; team < blockDim.y; ++team)
          sum += parts[team * chunks * kChunkCols + col];
        partials(v)[col] = sum;
      }
    }
  }

  CAKE_DEVICE float* partials(int vector) const {
    return args_.workspace + (u64(place_.index) * kVectors + vector) * args_.width();
  }

  const Args& args_;
  const Place place_;
  const u32 team_ = place_.index * blockDim.y + threadIdx.y, teams_ = place_.count * blockDim.y;
  const Row own_{args_, 0};  // for the columns of its parts
  const bool has_parts_ = kVectors > 0 && args_.workspace;
  u32 round_ = 0;
  Parts parts_[kHeld]{};
  Held next_{};
};

}  // namespace cake::rms_norm
