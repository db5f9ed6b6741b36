// Backward. Each team stays for its share of the rows, and keeps its part of the weight's gradient
// in registers. A second kernel adds the parts in a fixed order.
#pragma once

#include "rms_norm/team.cuh"

namespace cake::rms_norm {

template <Fit kFit, bool kNested>
class Backward {
  using Row = rms_norm::Row<kFit, kNested>;

 public:
  CAKE_DEVICE explicit Backward(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() {
    for (u32 step = kHeld; partials_ && own_.has(step); ++step) store_part(step, {});
    if (config::row_ahead) load({args_, team_}, next_);
    u32 parity = 0;
#pragma unroll 1
    for (u32 first = blockIdx.x * blockDim.y; first < args_.rows; first += teams_, parity ^= 1) {
      run_row({args_, first + threadIdx.y}, parity);
    }
    if (!partials_) return;
    if (blockDim.y > 1) return add_teams();
#pragma unroll
    for (int step = 0; step < kHeld; ++step) store_part(step, parts_[step]);
  }

 private:
  // The sum's gradient is loaded with the rest, where there are registers for it.
  static constexpr bool kHoldsSum = config::adds && kHeld <= 2;
  struct Inputs {
    Chunk x, grad, sum_grad;
  };
  using Part = Run<Dtype::kFp32, kChunkCols>;
  struct alignas(8) Sums {
    float squares, products;  // of x, and of x and the gradient behind the weight
  };

  CAKE_DEVICE void run_row(const Row row, u32 parity) {
    Inputs held[kHeld];
#pragma unroll
    for (int step = 0; config::row_ahead && step < kHeld; ++step) held[step] = next_[step];
    config::row_ahead ? load({args_, row.index() + teams_}, next_) : load(row, held);

    Sums sums{};
#pragma unroll
    for (int step = 0; step < kHeld; ++step) add(row, step, held[step], sums);
#pragma unroll 1
    for (u32 step = kHeld; row.has(step); ++step) add(row, step, load(row, step), sums);
    sums = sum_team(sums, parity);
#pragma unroll
    for (int step = 0; kNested && step < kHeld; ++step) {
      forget(held[step].x);
      forget(held[step].grad);
    }

    const float inverse = inverse_rms(args_, sums.squares);
    const float share = sums.products * inverse * inverse / float(args_.cols);
    if (row.index() >= args_.rows) return;
#pragma unroll
    for (int step = 0; step < kHeld; ++step)
      finish(row, step, held[step], inverse, share, parts_[step]);
#pragma unroll 1
    for (u32 step = kHeld; row.has(step); ++step) {
      Part part = partials_ ? load_part(step) : Part{};
      finish(row, step, load(row, step), inverse, share, part);
      if (partials_) store_part(step, part);
    }
  }

  CAKE_DEVICE Inputs load(const Row& row, u32 step) const {
    return {row.load(args_.x, step), row.load(args_.grad, step),
            kHoldsSum ? row.load(args_.residual, step) : Chunk{}};
  }

  CAKE_DEVICE void load(const Row& row, Inputs (&into)[kHeld]) const {
#pragma unroll
    for (int step = 0; step < kHeld; ++step) into[step] = load(row, step);
  }

  CAKE_DEVICE void add(const Row& row, u32 step, const Inputs& in, Sums& sums) const {
    const auto weight = load_weight(args_, row, step);
    FloatPair squares, products;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const FloatPair x = in.x.pair(i);
      squares = fused_multiply_add(x, x, squares);
      products =
          fused_multiply_add(x, Step::weighted(args_, in.grad.pair(i), weight.pair(i)), products);
    }
    sums.squares += squares.low + squares.high;
    sums.products += products.low + products.high;
  }

  // Rows alternate between two sets of slots, so that one barrier a row is enough.
  static CAKE_DEVICE Sums sum_team(Sums sums, u32 parity) {
    __shared__ Sums per_warp[2][kWarpSize];
    return row_reduce<Team>(sums, {}, per_warp[parity], [](auto lanes, Sums own) {
      return Sums{lanes.sum(own.squares), lanes.sum(own.products)};
    });
  }

  CAKE_DEVICE void finish(const Row& row, u32 step, const Inputs& in, float inverse, float share,
                          Part& part) const {
    const auto weight = load_weight(args_, row, step);
    const Chunk sum_grad =
        config::adds && !kHoldsSum ? row.load(args_.residual, step) : in.sum_grad;
    Chunk result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const FloatPair x = in.x.pair(i), grad = in.grad.pair(i);
      const FloatPair across =
          fused_multiply_add(x, -share, Step::weighted(args_, grad, weight.pair(i)));
      result.set_pair(i, fused_multiply_add(across, inverse, sum_grad.pair(i)));
      if (kHasWeight)
        part.set_pair(i, fused_multiply_add(grad, Step::normalized(x, inverse), part.pair(i)));
    }
    row.template store<Element>(args_.out, step, result);
  }

  // Only what a very wide row does not hold in registers is read back, and by the same thread.
  CAKE_DEVICE Part load_part(u32 step) const {
    Part part{};
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (i < own_.room(step)) part.word[i] = bits_of(partials_[own_.col(step) + i]);
    }
    return part;
  }

  CAKE_DEVICE void store_part(u32 step, Part part) const {
    own_.template store<float>({partials_, 0}, step, part);
  }

  // Teams that share a CTA hold their whole rows.
  CAKE_DEVICE void add_teams() const {
    extern __shared__ Part per_team[];
    const u32 chunks = ceil_div(args_.cols, kChunkCols);
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
      if (own_.room(step) > 0)
        per_team[threadIdx.y * chunks + own_.col(step) / kChunkCols] = parts_[step];
    }
    __syncthreads();
    const float* const parts = reinterpret_cast<const float*>(per_team);
    for (u32 col = threadIdx.y * blockDim.x + threadIdx.x; col < args_.cols;
         col += blockDim.x * blockDim.y) {
      float sum = 0;
#pragma unroll 4
      for (u32 team = 0; team < blockDim.y; ++team) sum += parts[team * chunks * kChunkCols + col];
      partials_[col] = sum;
    }
  }

  const Args& args_;
  const u32 team_ = blockIdx.x * blockDim.y + threadIdx.y, teams_ = gridDim.x * blockDim.y;
  const Row own_{args_, 0};  // for the columns of its parts
  float* const partials_ =
      kHasWeight && args_.workspace ? args_.workspace + u64(blockIdx.x) * args_.cols : nullptr;
  Part parts_[kHeld]{};
  Inputs next_[kHeld];
};

CAKE_DEVICE void finish_weight_grad(const Args& args) {
  constexpr int kShares = kWeightGradBlock.teams, kAtOnce = 18;  // one round for 288 parts
  __shared__ float share_sums[kShares][kWarpSize];
  const u32 col = blockIdx.x * kWarpSize + threadIdx.x;
  float sum = 0;
#pragma unroll 1
  for (u32 first = threadIdx.y; first < args.partials; first += kAtOnce * kShares) {
    u32 parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 row = first + i * kShares;
      const float* const part = args.workspace + (u64(row) * args.cols + col);
      parts[i] =
          ptx::load_if<Access::kReadOnly, 4>(row < args.partials && col < args.cols, part).word[0];
    }
#pragma unroll
    for (const u32 part : parts) sum += float_from(part);
  }
  share_sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || col >= args.cols) return;
#pragma unroll
  for (int share = 1; share < kShares; ++share) sum += share_sums[share][threadIdx.x];
  static_cast<WeightElement*>(args.weight_grad)[col] = narrow<kWeightDtype>(sum);
}

}  // namespace cake::rms_norm
