// A row of any width and alignment, kept in shared memory. What does not fit is read in each pass.
#pragma once

#include "common/held_rows/owner.cuh"
#include "common/ptx_async.cuh"

namespace cake::held {

// Chunks follow the boundaries of the result, so the first may start before column 0. A thread
// reads back only what it has copied, which needs no barrier.
template <class Spec>
class SharedRow : public Owner<Spec, true> {
  using Base = Owner<Spec, true>;
  using Base::args_, Base::at, Base::kChunkCols, Base::row;
  using typename Base::Out;

 public:
  explicit CAKE_DEVICE SharedRow(const typename Spec::Args& args)
      : Base(args),
        out_(at(args.out, 0, Out())),
        first_(row() < args.rows ? this->thread() * kChunkCols - Out::misalignment(out_)
                                 : args.cols),
        visible_(this->visible_cols()),
        kept_end_(min<int>(visible_, first_ + args.kept_chunks * stride())) {
    Inputs<Spec>().for_each([&](int i, auto chunk) {
      is_aligned_ &= chunk.misalignment(at(args.inputs[i], 0, chunk)) == Out::misalignment(out_);
    });
    const auto policy = this->load_policy();
    for_each_slot([&](int col, Slot slot) {
      if (is_whole(col)) {
        slot.for_each([&](int i, auto& chunk) {
          ptx::cp_async<sizeof chunk>(&chunk, at(args.inputs[i], 0, chunk) + col, policy);
        });
      } else {
        slot.for_each([&](int i, auto& chunk) { chunk = load_any(i, col, chunk); });
      }
    });
    this->prefetch_later_row();
    ptx::cp_async_wait_all();
  }

  template <class Partial, class Add>
  CAKE_DEVICE Partial fold(Partial start, Add add) const {
    Partial total = start;
    for_each_block([&](Maxima, auto fold) { total.merge(fold(start, add)); });
    return total;
  }

  // All that is kept is one block, and each other chunk is one.
  template <class Body>
  CAKE_DEVICE void for_each_block(Body body) const {
    Inputs<Spec> top = Inputs<Spec>::filled(Spec::padding(args_));
    for_each_kept([&](int, const Inputs<Spec>& inputs) { top.keep_larger(inputs); });
    body(top.maxima(), [&](auto start, auto add) {
      auto total = start;
      for_each_kept([&](int col, const Inputs<Spec>& inputs) {
        total.merge(inputs.fold(start, add, col, visible_));
      });
      return total;
    });
    for_each_other([&](int col, const Inputs<Spec>& inputs) {
      body(inputs.maxima(),
           [&](auto start, auto add) { return inputs.fold(start, add, col, visible_); });
    });
  }

  template <class Result>
  CAKE_DEVICE void write(Result result) const {
    int next = first_;
    const auto write_chunk = [&](int col, const Inputs<Spec>& inputs) {
      Out out = inputs.map(result);
      next = col + stride();
      if (col >= 0 && col + kChunkCols <= visible_) return out.store(out_ + col, kChunkCols);
      out.cut(visible_ - col, Spec::masked_result());
      store(col, out);
    };
    for_each_kept(write_chunk);
    for_each_other(write_chunk);
#pragma unroll 1
    for (; next < int(args_.cols); next += stride())
      store(next, Out::filled(Spec::masked_result()));
  }

 private:
  using Second = typename Inputs<Spec>::Second;

  // Where a thread keeps one chunk of each input.
  struct Slot {
    Out* first;
    Second* second;

    template <class Body>
    CAKE_DEVICE void for_each(Body body) const {
      body(0, *first);
      if constexpr (Spec::kInputs == 2) body(1, *second);
    }
  };

  CAKE_DEVICE int stride() const { return this->threads() * kChunkCols; }

  // Shared memory has all of the first input's chunks, and then the second's.
  template <int kUnroll = 1, class Body>
  CAKE_DEVICE void for_each_slot(Body body) const {
    extern __shared__ __align__(kChunkBytes) u8 kept_chunks[];
    const int threads = blockDim.x * blockDim.y, own = threadIdx.y * blockDim.x + threadIdx.x;
    Out* const firsts = reinterpret_cast<Out*>(kept_chunks);
    Slot slot{firsts + own, reinterpret_cast<Second*>(firsts + args_.kept_chunks * threads) + own};
#pragma unroll kUnroll
    for (int col = first_; col < kept_end_; col += stride()) {
      body(col, slot);
      slot.first += threads, slot.second += threads;
    }
  }

  // These two call `body(col, inputs)` for this thread's visible chunks.
  template <class Body>
  CAKE_DEVICE void for_each_kept(Body body) const {
    for_each_slot<2>([&](int col, Slot slot) {
      body(col, {*slot.first, Spec::kInputs == 2 ? *slot.second : Second()});
    });
  }

  template <class Body>
  CAKE_DEVICE void for_each_other(Body body) const {
    Inputs<Spec> inputs;
#pragma unroll 1
    for (int col = kept_end_; col < visible_; col += stride()) {
      if (is_whole(col)) {
        inputs.for_each([&](int i, auto& chunk) {
          chunk.load(at(args_.inputs[i], 0, chunk) + col, kChunkCols);
        });
      } else {
        inputs.for_each([&](int i, auto& chunk) { chunk = load_any(i, col, chunk); });
      }
      body(col, inputs);
    }
  }

  CAKE_DEVICE bool is_whole(int col) const {
    return is_aligned_ && col >= 0 && col + kChunkCols <= visible_;
  }

  template <class Chunk>
  CAKE_DEVICE Chunk load_any(int input, int col, const Chunk& like) const {
    const auto* const from = at(args_.inputs[input], 0, like) + col;
    Chunk chunk = Chunk::filled(Spec::padding(args_));
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (u32(col + i) < visible_) chunk[i] = from[i];
    }
    return chunk;
  }

  CAKE_DEVICE void store(int col, Out chunk) const {
    if (col >= 0 && col + kChunkCols <= args_.cols) return chunk.store(out_ + col, kChunkCols);
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (u32(col + i) < args_.cols) out_[col + i] = chunk[i];
    }
  }

  typename Out::Element* const out_;
  const int first_, visible_, kept_end_;  // columns
  bool is_aligned_ = true;                // whether every input's chunks are where the result's are
};

}  // namespace cake::held
