// Forward: load a row, find its center, add up its squares, normalize, and store or quantize.
#pragma once

#include "common/formats/encoders.cuh"
#include "common/formats/tile_writer.cuh"
#include "rms_norm/team.cuh"

namespace cake::rms_norm {

template <class Owner, Fit kFit, bool kNested>
class Forward {
  using Row = rms_norm::Row<Owner, kFit, kNested>;

 public:
  CAKE_DEVICE Forward(const Args& args, Place place)
      : args_(args), row_(args, place.index * blockDim.y + threadIdx.y) {}

  CAKE_DEVICE void run() {
    if constexpr (kClustered) Exchange::open();
#pragma unroll
    for (int step = 0; step < kHeld; ++step) held_[step] = load(step);
    // Without a branch here, taken or not, ptxas would issue those loads one after another.
    prefetch({args_, row_.index() + args_.rows_ahead});
    if constexpr (kBlock > 1) prepare_scales();
    if constexpr (kClustered) Exchange::wait_until_open();
    center_ = Center::of(args_, [&](Center so_far, int round) {
      return sum_row(round, so_far, [](FloatPair x) { return x.low + x.high; });
    });
    const auto squares = [](FloatPair x) {
      return fused_multiply_add(x.high, x.high, x.low * x.low);
    };
    inverse_ = Step::inverse_rms(args_, sum_row(kForm.reductions() - 1, center_, squares));

    if constexpr (!kFormat.quantizes()) {
      write_each([&](u32 step, Chunk y) { row_.template store<Element>(args_.out, step, y); });
    } else if constexpr (kBlock > 1) {
      write_each([&](u32 step, Chunk y) { quantize_blocks(step, y); });
    } else {
      const Encoder encoder = row_encoder();
      const bool first =
          threadIdx.x == 0 && row_.index() < (kFormat.scope == Scope::kRow ? args_.rows : 1);
      if (first) reinterpret_cast<u32*>(args_.scales)[row_.index()] = encoder.scale();
      write_each([&](u32 step, Chunk y) { store_codes(step, encoder, y); });
    }
  }

 private:
  static constexpr bool kClustered = Owner::kCtas > 1;
  // LayerNorm waits for its bias there anyway, and needs the registers.
  static constexpr bool kLoadsWeightLate = kHasBias;
  static constexpr int kGroupLanes = kSumGroupCols / kChunkCols;
  using Exchange = ClusterExchange<kForm.reductions()>;
  using Encoder = EncoderOf<kFormat, kDtype, __CUDA_ARCH__>;
  struct Inputs {
    Chunk x, other;
    WeightChunk weight;

    CAKE_DEVICE FloatPair pair(int i) const { return Step::input(x.pair(i), other.pair(i)); }
  };

  CAKE_DEVICE Inputs load(u32 step) const {
    return {row_.load(args_.x, step), kHasOther ? row_.load(args_.other, step) : Chunk{},
            kLoadsWeightLate ? WeightChunk{} : load_vector<kHasWeight>(args_.weight, row_, step)};
  }

  // Beside a residual, whole rows at once are up to 6% slower than a request for each line.
  CAKE_DEVICE void prefetch(const Row& row) const {
    if (!kHasOther) return row.prefetch_whole(args_.x);
    row.template prefetch_lines<kHeld>(args_.x);
    row.template prefetch_lines<kHeld>(args_.other);
  }

  template <class Body>
  CAKE_DEVICE void for_each_chunk(Body body) const {
#pragma unroll
    for (int step = 0; step < kHeld; ++step) body(step, held_[step]);
#pragma unroll 1
    for (u32 step = kHeld; row_.has(step); ++step) body(step, load(step));
  }

  // Of `term(pair)` over the centered row.
  template <class Term>
  CAKE_DEVICE float sum_row(int round, Center center, Term term) {
    const auto sum_group = [&](u32 step, const Inputs& in) {
      float terms[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        terms[i] = term(deviation<kFit>(in.pair(i), center, row_.room(step), i));
      return Lanes<kGroupLanes, !kClustered>::sum(sum_pairwise(terms));
    };
    const bool is_one_group = kHeld == 1 && !kClustered && args_.cols <= kSumGroupCols;
    const float sum = is_one_group ? 0.0f + sum_group(0, held_[0]) : add_groups(round, sum_group);
#pragma unroll
    for (Inputs& in : held_) {
      forget(in.x);
      if (kHasOther && (kNested || kForm.kind != Kind::kRms)) forget(in.other);
    }
    return sum;
  }

  // Each round has its own shared memory.
  template <class SumGroup>
  CAKE_DEVICE float add_groups(int round, SumGroup sum_group) const {
    extern __shared__ float all_group_sums[];
    const u32 groups = ceil_div(args_.cols, kSumGroupCols), lane = threadIdx.x % kWarpSize;
    float* const group_sums = all_group_sums + (round * blockDim.y + threadIdx.y) * groups;
    for_each_chunk([&](u32 step, const Inputs& in) {
      const float sum = sum_group(step, in);
      const u32 col = row_.col(step), group = col / kSumGroupCols;
      if constexpr (kClustered) {
        if (lane < Owner::kCtas && group < groups)
          Exchange::post(round, lane, group_sums + group, {sum});
      } else {
        if (lane % kGroupLanes == 0 && col < args_.cols) group_sums[group] = sum;
      }
    });
    if constexpr (kClustered) {
      Exchange::collect(round, groups);
    } else {
      __syncthreads();
    }
    float sum = 0;
#pragma unroll(kClustered ? 4 : 1)
    for (u32 group = lane; group < groups; group += kWarpSize) sum += group_sums[group];
    return Owner::Warp::sum(sum);
  }

  CAKE_DEVICE Chunk normalize(u32 step, const Inputs& in) const {
    const WeightChunk bias = load_vector<kHasBias>(args_.bias, row_, step);
    const WeightChunk weight =
        kLoadsWeightLate ? load_vector<kHasWeight>(args_.weight, row_, step) : in.weight;
    Chunk y;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      y.set_pair(i, Step::output(args_, Step::centered(in.pair(i), center_), inverse_,
                                 weight.pair(i), bias.pair(i), in.other.pair(i)));
    }
    return y;
  }

  // It may replace the residual, so this comes after a chunk's last load.
  CAKE_DEVICE void store_sum(u32 step, const Inputs& in) const {
    if constexpr (config::adds) {
      Chunk sum;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) sum.set_pair(i, Step::plus(in.x.pair(i), in.other.pair(i)));
      row_.template store<Element>(args_.other_out, step, sum);
    }
  }

  template <class Write>
  CAKE_DEVICE void write_each(Write write) const {
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
      store_sum(step, held_[step]);
      write(step, kFormat.scope == Scope::kRow ? results_[step] : normalize(step, held_[step]));
    }
#pragma unroll 1
    for (u32 step = kHeld; row_.has(step); ++step) {
      const Inputs in = load(step);
      store_sum(step, in);
      write(step, normalize(step, in));
    }
  }

  CAKE_DEVICE void quantize_blocks(u32 step, Chunk y) const {
    auto amax = Encoder::start();
    amax.add(y);
    amax.template reduce_lanes<kBlock / kChunkCols>();
    const Encoder encoder(amax, args_.rule, given_scale_);
    const StoreIf store{row_.col(step) % kBlock == 0 && row_.room(step) > 0};
    scales_.put(row_.index(), row_.col(step) / kBlock, encoder.scale(), store);
    store_codes(step, encoder, y);
  }

  CAKE_DEVICE auto row_encoder() {
    if constexpr (kFormat.scope == Scope::kTensor) {
      return GeneralEncoder<kFormat, kDtype, __CUDA_ARCH__>(given_scale_);
    } else {
      __shared__ u32 maxima[kWarpSize];
      auto amax = Encoder::start();
#pragma unroll
      for (int step = 0; step < kHeld; ++step)
        amax.add(results_[step] = normalize(step, held_[step]));
#pragma unroll 1
      for (u32 step = kHeld; row_.has(step); ++step) amax.add(normalize(step, load(step)));
      amax.template reduce_row<Team>(maxima);
      return Encoder(amax, args_.rule);
    }
  }

  CAKE_DEVICE void store_codes(u32 step, Encoder encoder, Chunk y) const {
    row_.template store<u8, 8 / kFormat.code_bits>(args_.out, step, encoder.codes(y));
  }

  // Zeroes their padding. And a store of part of a sector waits for the rest to be read, so one row
  // of the eight that share each asks for it now.
  CAKE_DEVICE void prepare_scales() const {
    const u32 row = row_.index(), block = threadIdx.x * (kFormat.has_byte_scales() ? 4 : 1);
    const bool asks = kFormat.has_byte_scales() ? row % 2 == 0 && row % 128 < 32 : row % 8 == 0;
    if (asks && row < args_.rows && block < scales_.blocks) {
      scales_.put(row, block, 0, [](u8* to, u32, bool wanted) {
        if (wanted) ptx::prefetch_to_l2(to);
      });
    }
    if (scales_.has_padding()) {
      const u64 workers = u64(gridDim.x) * blockDim.y * blockDim.x;
      scales_.zero_padding(u64(row_.index()) * blockDim.x + threadIdx.x, workers,
                           GlobalMemory<kFit>::zero_word);
    }
  }

  const Args& args_;
  const Row row_;
  const Scales scales_ = scales_of(args_);
  const float given_scale_ = given_scale(args_);
  Inputs held_[kHeld];
  Center center_;
  float inverse_;
  Chunk results_[kHeld];  // for fp8_row, which needs them twice
};

}  // namespace cake::rms_norm
