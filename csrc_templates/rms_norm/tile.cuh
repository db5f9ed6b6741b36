// Forward for rows that fit a team's registers. A thread holds the same columns of several rows,
// which share its loads of the weight and bias, and every barrier.
#pragma once

#include "common/rows/tile_sums.cuh"
#include "rms_norm/team.cuh"

namespace cake::rms_norm {

constexpr Tile kTile = Tile{config::tile_threads, config::tile_chunks,   config::tile_rows,
                            config::cluster,      config::tile_resident, config::persistent}
                           .fitted(kForm);

// A template, so that only the programs that use it compile it.
template <int kThreads, int kRows, int kCtas>
class TileForward {
 public:
  CAKE_DEVICE TileForward(const Args& args, Place place) : args_(args), place_(place) {}

  CAKE_DEVICE void run() {
    if constexpr (kCtas > 1) Exchange::open();
    u32 first = place_.index * kTile.rows_per_cta();
    Held held = load(first);
#pragma unroll
    for (int step = 0; step < kChunks; ++step) vectors_[step] = load_vectors(step);
    if constexpr (config::row_ahead && !config::persistent) prefetch(first + args_.rows_ahead);
    issue_loads_now(first);
    if constexpr (kCtas > 1) Exchange::wait_until_open();

    if constexpr (!config::persistent) {
      normalize(first, held);
    } else {
      const u32 stride = place_.count * kTile.rows_per_cta();
#pragma unroll 1
      for (; first < args_.rows; first += stride) {
        const Held next = load(first + stride);
        issue_loads_now(first);
        normalize(first, held);
        held = next;
      }
    }
  }

 private:
  static constexpr int kChunks = kTile.chunks, kTerms = kRows * kChunks;
  static constexpr int kLanes = min<int>(kThreads, kWarpSize), kWarps = kCtas * kThreads / kLanes;
  static constexpr int kGroups = kWarps * kChunks;  // of normalize.h, if the team is whole warps
  // The rows stay widened across their sums if that leaves a third of the registers free.
  static constexpr int kOtherRegisters = kChunks * kForm.vectors() * WeightChunk::kWords +
                                         (config::persistent ? kTerms * Chunk::kWords : 0);
  static constexpr bool kHoldsFloats =
      kGatesFirst || 3 * (kTerms * kChunkCols + kOtherRegisters) <= 2 * kTile.registers();

  // A warp's chunks are neighbours, so they lie at constant offsets however many warps there are.
  static constexpr int kStepCols = kLanes * kChunkCols;

  using Owner = Cluster<kCtas, kWarps == 1 ? kThreads : 0>;
  using Memory = GlobalMemory<Fit::kAligned, kAccess>;
  using Row = rms_norm::Row<Owner, Fit::kAligned, false>;
  using Exchange = ClusterExchange<2>;
  using InWarp = TileSums<kLanes, kRows, kChunks>;
  using AcrossWarps = TileSums<max(min<int>(kGroups, kWarpSize), kRows), kRows>;
  using Sums = If<kWarps == 1, InWarp, AcrossWarps>;

  struct Inputs {
    Chunk x, other;

    CAKE_DEVICE FloatPair pair(int i) const { return Step::input(x.pair(i), other.pair(i)); }
  };
  struct Held {
    Inputs at[kRows][kChunks];
  };
  struct Vectors {
    WeightChunk weight, bias;
  };

  static CAKE_DEVICE u32 warp() { return Owner::thread() / kLanes; }
  static CAKE_DEVICE u32 first_col() {
    if (kChunks == 1 || kWarps == 1) return Owner::thread() * kChunkCols;
    return warp() * kChunks * kStepCols + threadIdx.x % kLanes * kChunkCols;
  }
  static CAKE_DEVICE u32 row(u32 first, int r) {
    return first + r * kTile.teams() + (kTile.teams() > 1 ? threadIdx.y : 0);
  }

  CAKE_DEVICE bool has(int step) const { return int(args_.cols - first_col()) > step * kStepCols; }
  CAKE_DEVICE bool has(u32 row, int step) const { return row < args_.rows && has(step); }

  static CAKE_DEVICE Element* at(StridedRows rows, u32 row, int step) {
    return rows.at<Element, false>(row, first_col()) + step * kStepCols;
  }

  CAKE_DEVICE Held load(u32 first) const {
    const auto policy = Row(args_, first).load_policy();
    Held held;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const int r = i / kChunks, step = i % kChunks;
      const auto chunk_of = [&](StridedRows rows) {
        return Memory::load_or_zero<kDtype, kChunkCols>(at(rows, row(first, r), step),
                                                        has(row(first, r), step), policy);
      };
      held.at[r][step] = {chunk_of(args_.x), kHasOther ? chunk_of(args_.other) : Chunk{}};
    }
    return held;
  }

  CAKE_DEVICE Vectors load_vectors(int step) const {
    const auto chunk_of = [&](const void* vector) {
      const auto* const first = static_cast<const WeightElement*>(vector) + first_col();
      return GlobalMemory<Fit::kAligned>::load_or_zero<kWeightDtype, kChunkCols>(
          first + step * kStepCols, has(step));
    };
    return {kHasWeight ? chunk_of(args_.weight) : WeightChunk{},
            kHasBias ? chunk_of(args_.bias) : WeightChunk{}};
  }

  CAKE_DEVICE void prefetch(u32 first) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Row ahead(args_, row(first, r));
      if (kWarps > 1 && !kHasOther) {
        ahead.prefetch_whole(args_.x);
      } else {
        ahead.template prefetch_lines<kChunks>(args_.x);
        if (kHasOther) ahead.template prefetch_lines<kChunks>(args_.other);
      }
    }
  }

  CAKE_DEVICE void normalize(u32 first, Held& held) {
    Center centers[kRows];
#pragma unroll
    for (int round = 0; round < kForm.reductions() - 1; ++round) {
      const float sum = sum_rows(held, centers, [](FloatPair x) { return x.low + x.high; });
      const float mean = sum / float(args_.cols);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        (round == 0 ? centers[r].mean : centers[r].correction) = Sums::from_row(r, mean);
    }
    const auto squares = [](FloatPair x) {
      return fused_multiply_add(x.high, x.high, x.low * x.low);
    };
    const float sum_of_squares = sum_rows(held, centers, squares);
    const float inverse = Step::inverse_rms(args_, sum_of_squares);
    float inverses[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) inverses[r] = Sums::from_row(r, inverse);

#pragma unroll
    for (int step = 0; step < kChunks; ++step) {
      // Or they would be widened ahead of the loop, into twice the registers.
      if (config::persistent && kWeightDtype != Dtype::kFp32) {
        if (kHasWeight) forget(vectors_[step].weight);
        if (kHasBias) forget(vectors_[step].bias);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        write(row(first, r), step, held.at[r][step], vectors_[step], centers[r], inverses[r]);
    }
  }

  // Of `term(pair)` over the centered row that `Sums` gives this lane.
  template <class Term>
  CAKE_DEVICE float sum_rows(Held& held, const Center (&centers)[kRows], Term term) {
    float sums[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      const int r = j / kChunks, step = j % kChunks;
      Inputs& in = held.at[r][step];
      float terms[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) terms[i] = term(Step::centered(in.pair(i), centers[r]));
      sums[j] = sum_pairwise(terms);
      if (kForm.centers() && !has(step)) sums[j] = 0;
      if (!kHoldsFloats) forget(in.x);
      if (!kHoldsFloats && config::adds) forget(in.other);
    }
    if constexpr (kWarps == 1) {
      return 0.0f + InWarp::of_own_row(sums);
    } else {
      return add_groups(InWarp::of_terms(sums));
    }
  }

  // Rounds alternate between two sets of slots, so that one barrier each is enough.
  CAKE_DEVICE float add_groups(float group_sum) {
    __shared__ float all_slots[2][kTile.teams()][kRows * kGroups];
    float* const slots = all_slots[round_ % 2][kTile.teams() > 1 ? threadIdx.y : 0];
    Words<1> thread{{threadIdx.x}};
    if (config::persistent) forget(thread);  // or the slots' addresses would stay in registers
    const u32 lane = thread.word[0] % kWarpSize;
    const u32 term = lane % kTerms, groups = kCtas * Owner::threads() / kWarpSize * kChunks;
    float* const own = slots + term / kChunks * kGroups + warp() * kChunks + term % kChunks;
    if constexpr (kCtas > 1) {
#pragma unroll
      for (u32 ctas = 0; ctas < kCtas; ctas += kWarpSize / kTerms) {
        const u32 cta = ctas + lane / kTerms;
        if (cta < kCtas) Exchange::post(round_, cta, own, {group_sum});
      }
      Exchange::collect(round_, kRows * groups);
    } else {
      if (lane < kTerms) *own = group_sum;
      __syncthreads();
    }
    ++round_;

    float sums[kRows]{};
    const u32 first = lane % max(kGroups, kRows);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int group = 0; group < kGroups; group += kWarpSize)
        sums[r] += int(groups - first) > group ? slots[r * kGroups + group + first] : 0;
    }
    return AcrossWarps::of_own_row(sums);
  }

  CAKE_DEVICE void write(u32 row, int step, const Inputs& in, const Vectors& vectors, Center center,
                         float inverse) const {
    Chunk y, sum;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      y.set_pair(i, Step::output(args_, Step::centered(in.pair(i), center), inverse,
                                 vectors.weight.pair(i), vectors.bias.pair(i), in.other.pair(i)));
      sum.set_pair(i, Step::plus(in.x.pair(i), in.other.pair(i)));
    }
    if constexpr (config::adds)
      Memory::store(reinterpret_cast<u8*>(at(args_.other_out, row, step)), sum, has(row, step));
    Memory::store(reinterpret_cast<u8*>(at(args_.out, row, step)), y, has(row, step));
  }

  const Args& args_;
  const Place place_;
  Vectors vectors_[kChunks];
  u32 round_ = 0;
};

}  // namespace cake::rms_norm
