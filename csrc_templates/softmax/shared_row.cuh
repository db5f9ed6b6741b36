// A row of any width and alignment, kept in shared memory. What does not fit is read in each pass.
#pragma once

#include "common/global_memory.cuh"
#include "common/ptx_async.cuh"
#include "softmax/owner.cuh"

namespace cake::softmax {

// Chunks follow the 16-byte boundaries of the result, so the first may start before column 0. A
// thread reads back only what it has copied, which needs no barrier.
class SharedRow : public Owner<true> {
 public:
  explicit CAKE_DEVICE SharedRow(const Args& args)
      : Owner(args),
        args_(args),
        out_(args.out.at<Element, false>(row(), 0)),
        slots_(first_slot()),
        first_(row() < args.rows ? thread() * kChunkCols - misalignment(out_) : args.cols),
        visible_(row() < args.rows ? args.visible_cols(row()) : 0),
        kept_end_(min<int>(visible_, first_ + args.kept_chunks * stride())) {
    const auto policy = ptx::evict_first_if(row() >= args.first_evicted_row);
    Chunk* slot = slots_;
#pragma unroll 1
    for (int col = first_; col < kept_end_; col += stride()) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i, slot += slot_stride()) {
        if (is_whole(input(i), col, visible_)) {
          ptx::cp_async(slot, input(i) + col, policy);
        } else {
          *slot = load_values(input(i), col);
        }
      }
    }
    prefetch_later_row(args);
    ptx::cp_async_wait_all();
  }

  template <class Partial, class Add>
  CAKE_DEVICE Partial fold(Partial start, Add add) const {
    Partial total = start;
    for_each([&](int, const Inputs& inputs) { total.merge(inputs.fold(start, add)); });
    return total;
  }

  template <class Result>
  CAKE_DEVICE void write(Result result) const {
    int col = for_each([&](int col, const Inputs& inputs) {
      const Chunk out = inputs.map(result);
      if (col >= 0 && col + kChunkCols <= visible_) {
        store_whole(col, out);
      } else {
        store(col, cut(out, visible_ - col, masked_result()));
      }
    });
#pragma unroll 1
    for (; col < int(args_.cols); col += stride()) store(col, filled(masked_result()));
  }

 private:
  using Memory = GlobalMemory<Fit::kAligned>;

  CAKE_DEVICE int stride() const { return threads() * kChunkCols; }
  static CAKE_DEVICE Chunk* first_slot() {
    extern __shared__ Chunk slots[];
    return slots + threadIdx.y * blockDim.x + threadIdx.x;
  }
  static CAKE_DEVICE int slot_stride() { return blockDim.x * blockDim.y; }

  CAKE_DEVICE const Element* input(int i) const {
    return args_.inputs[i].at<Element, false>(row(), 0);
  }
  CAKE_DEVICE bool is_whole(const Element* values, int col, int end) const {
    return col >= 0 && col + kChunkCols <= end && misalignment(values) == misalignment(out_);
  }

  // Calls `body(col, inputs)` for this thread's visible chunks, and returns the next one's column.
  template <class Body>
  CAKE_DEVICE int for_each(Body body) const {
    int col = first_;
    const Chunk* slot = slots_;
    Inputs inputs;
#pragma unroll 2
    for (; col < kept_end_; col += stride()) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i, slot += slot_stride()) inputs.chunks[i] = *slot;
      body(col, inputs);
    }
#pragma unroll 1
    for (; col < visible_; col += stride()) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i) inputs.chunks[i] = load(input(i), col);
      body(col, inputs);
    }
    return col;
  }

  CAKE_DEVICE Chunk load(const Element* values, int col) const {
    if (!is_whole(values, col, visible_)) return load_values(values, col);
    return Memory::load_or_zero<kDtype, kChunkCols>(values + col, kChunkCols);
  }

  CAKE_DEVICE Chunk load_values(const Element* values, int col) const {
    const Element* const from = values + col;
    Chunk chunk = filled(padding(args_));
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (u32(col + i) < visible_) reinterpret_cast<Element*>(chunk.word)[i] = from[i];
    }
    return chunk;
  }

  CAKE_DEVICE void store_whole(int col, Chunk chunk) const {
    Memory::store(reinterpret_cast<u8*>(out_ + col), chunk, kChunkBytes);
  }

  CAKE_DEVICE void store(int col, Chunk chunk) const {
    if (is_whole(out_, col, args_.cols)) return store_whole(col, chunk);
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (u32(col + i) < args_.cols) out_[col + i] = reinterpret_cast<Element*>(chunk.word)[i];
    }
  }

  const Args& args_;
  Element* const out_;
  Chunk* const slots_;                    // this thread's
  const int first_, visible_, kept_end_;  // columns
};

}  // namespace cake::softmax
