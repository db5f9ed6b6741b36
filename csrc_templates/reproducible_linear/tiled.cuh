// Many tokens. Each slice of a CTA runs a chain for the whole tile, a piece at a time: the next
// piece is loaded while this one, widened and turned in shared memory, is multiplied.
#pragma once

#include "reproducible_linear/factors.cuh"

namespace cake::reproducible_linear {

constexpr int kSlices = kTile.slices, kSliceThreads = kTile.slice_threads();

struct alignas(16) Four {
  float of[4];

  CAKE_DEVICE void operator+=(const Four& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) of[i] += other.of[i];
  }
};

// Takes a piece of kRows rows from memory to a stage, where it lies column by column. Two
// neighbouring threads take the halves of a row's piece, and the stage's padding keeps them to
// different banks.
template <Fit kFit, Dtype kType, int kRows, int kThreadRows>
class Stage {
 public:
  CAKE_DEVICE Stage(float* shared, const void* rows, i64 stride, u32 first, u32 count)
      : shared_(shared) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) rows_[i] = Row::at(rows, stride, first + row(i), count);
  }

  CAKE_DEVICE void load(u32 piece, u32 depth) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (row(i) < kRows) held_[i] = rows_[i].load(piece + half() * 8, 0, depth);
    }
  }

  CAKE_DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) {
      if (row(i / 8) < kRows) at(half(), i % 8)[row(i / 8)] = element(held_[i / 8], i % 8);
    }
  }

  // A thread's rows come in fours, which lie apart so that a warp's reads are neighbours.
  static CAKE_DEVICE u32 row_of(u32 place, u32 four) {
    return (four * (kRows / kThreadRows) + place) * 4;
  }

  CAKE_DEVICE void read(int col, u32 place, Four* values) const {
#pragma unroll
    for (int i = 0; i < kThreadRows / 4; ++i) {
      values[i] = *reinterpret_cast<const Four*>(at(col / 8, col % 8) + row_of(place, i));
    }
  }

 private:
  static constexpr int kRuns = ceil_div(2 * kRows, kSliceThreads);
  using Row = FactorRow<kFit, kType>;

  static CAKE_DEVICE u32 half() { return threadIdx.x % 2; }
  static CAKE_DEVICE u32 row(int run) {
    return (run * kSliceThreads + threadIdx.x % kSliceThreads) / 2;
  }
  CAKE_DEVICE float* at(u32 half, int col) const {
    return shared_ + half * (8 * kRows + Tile::kStagePadding) + col * kRows;
  }

  float* const shared_;
  Row rows_[kRuns];
  Run<kType, 8> held_[kRuns];
};

// The first slice's pieces, in order. The others' lie beside them.
struct Walk {
  u32 depth, chain = 0, piece = 0;  // both are first columns

  CAKE_DEVICE bool done() const { return chain >= depth; }

  // Returns whether that ended a chain.
  CAKE_DEVICE bool advance() {
    const u32 panel = chain / kPanelCols * kPanelCols;
    piece += kDealCols;
    if (piece < min(panel + kPanelCols, depth)) return false;
    chain += kSlices * kPieceCols;
    piece = chain = chain == panel + kDealCols ? panel + kPanelCols : chain;
    return true;
  }
};

template <Fit kFit>
class Tiled {
 public:
  CAKE_DEVICE explicit Tiled(const Args& args) : args_(args) {}

  CAKE_DEVICE void run() {
    if (first_token() >= args_.tokens) return;
    for (u32 i = threadIdx.x; i < kFours; i += kBlock.threads) totals()[i] = {};
    Walk walk{args_.depth};
    load(walk);
#pragma unroll 1
    while (!walk.done()) {
      Sums sums{};
#pragma unroll 1
      for (bool ended = false; !ended;) {
        x_.store();
        weight_.store();
        sync_slice();
        ended = walk.advance();
        load(walk);
        multiply(sums);
        sync_slice();
      }
      add_chains(sums);
    }
    write_totals();
  }

 private:
  static constexpr int kTokens = kTile.tokens, kFeatures = kTile.features,
                       kFours = kTokens * kFeatures / 4;
  static constexpr int kAcross = kFeatures / kThreadFeatures,
                       kFoursAcross = ceil_div(kThreadFeatures, 4);
  static constexpr int kSliceFloats = kTile.slice_floats(),
                       kTokenFloats = kTile.stage_floats(kTokens);
  using TokenStage = Stage<kFit, kDtype, kTokens, kThreadTokens>;
  using WeightStage = Stage<kFit, kWeightDtype, kFeatures, kThreadFeatures>;
  using Sums = Four[kThreadTokens * kFoursAcross];

  CAKE_DEVICE void load(const Walk& walk) {
    x_.load(walk.piece + slice_ * kPieceCols, args_.depth);
    weight_.load(walk.piece + slice_ * kPieceCols, args_.depth);
  }

  CAKE_DEVICE void multiply(Sums& sums) const {
#pragma unroll
    for (int col = 0; col < kPieceCols; ++col) {
      Four x[ceil_div(kThreadTokens, 4)], w[kFoursAcross];
      x_.read(col, thread_ / kAcross, x);
      weight_.read(col, thread_ % kAcross, w);
#pragma unroll
      for (int i = 0; i < kThreadTokens * kThreadFeatures; ++i) {
        const int t = i / kThreadFeatures, f = i % kThreadFeatures;
        float& sum = sums[i / 4].of[i % 4];
        sum = fused_multiply_add(x[t / 4].of[t % 4], w[f / 4].of[f % 4], sum);
      }
    }
  }

  // Sums and totals lie by thread, and not by token and feature.
  CAKE_DEVICE void add_chains(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kThreadTokens * kFoursAcross; ++i) {
      if constexpr (kSlices == 1) {
        totals()[i * kSliceThreads + thread_] += sums[i];
      } else {
        reinterpret_cast<Four*>(memory_of(slice_))[i * kSliceThreads + thread_] = sums[i];
      }
    }
    if constexpr (kSlices > 1) {
      __syncthreads();
      for (u32 i = threadIdx.x; i < kFours; i += kBlock.threads) {
        Four total = totals()[i];
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          total += reinterpret_cast<Four*>(memory_of(slice))[i];
        totals()[i] = total;
      }
      __syncthreads();
    }
  }

  CAKE_DEVICE void write_totals() const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < kFours; i += kBlock.threads) {
      const u32 thread = i % kSliceThreads, t = i / kSliceThreads / kFoursAcross;
      const u32 token = first_token() + TokenStage::row_of(thread / kAcross, t / 4) + t % 4;
      const u32 feature =
          first_feature() + WeightStage::row_of(thread % kAcross, i / kSliceThreads % kFoursAcross);
      if (token >= args_.tokens || feature >= args_.features) continue;
      const Four total = totals()[i];
      Words<4> results;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        results.word[j] = bits_of(result(args_, min(feature + j, args_.features - 1), total.of[j]));
      }
      u8* const to = reinterpret_cast<u8*>(args_.out + (u64(token) * args_.features + feature));
      GlobalMemory<Fit::kAny>::store(to, results,
                                     min(args_.features - feature, 4u) * sizeof(float));
    }
  }

  static CAKE_DEVICE void sync_slice() {
    kSliceThreads == kWarpSize ? __syncwarp() : __syncthreads();
  }

  static CAKE_DEVICE Four* totals() {
    extern __shared__ Four shared[];
    return shared;
  }
  static CAKE_DEVICE float* memory_of(u32 slice) {
    return totals()[kFours].of + slice * kSliceFloats;
  }

  const Args& args_;
  const u32 slice_ = kSlices > 1 ? threadIdx.x / kSliceThreads : 0,
            thread_ = threadIdx.x % kSliceThreads;
  TokenStage x_{memory_of(slice_), args_.x, args_.x_stride, first_token(), args_.tokens};
  WeightStage weight_{memory_of(slice_) + kTokenFloats, args_.weight, args_.weight_stride,
                      first_feature(), args_.features};
};

}  // namespace cake::reproducible_linear
