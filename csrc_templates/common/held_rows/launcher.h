// Chooses how a row is held on a GPU, from its bytes and its alignment. The params that it reads
// are explained in softmax/family.toml.
#pragma once

#include "common/held_rows/row_kernel.h"

namespace cake::held {

// What the host needs to know of a Spec.
struct InputTypes {
  int inputs;
  Dtype dtypes[2];

  int chunk_cols() const { return held::chunk_cols(dtypes[0], dtypes[1]); }
  int chunk_bytes() const {  // of all the inputs
    return chunk_cols() * (bytes_of(dtypes[0]) + (inputs == 2 ? bytes_of(dtypes[1]) : 0));
  }
};

// A family's kernels. The one that takes a RegisterRow may be null.
struct Kernels {
  const char *shared, *registers;
  bool registers_may_cluster;
};

template <class Args>
class Launcher {
 public:
  Launcher(const Program& program, InputTypes types, Kernels kernels)
      : types_(types),
        shared_threads_(program.number("shared_threads")),
        slice_bytes_(program.number("slice_kib") << 10),
        kept_bytes_(min(program.number("kept_kib") << 10,
                        CudaDevice(program).max_shared_bytes() - kStaticBytes)),
        evicted_bytes_(program.number("evict_first_mib") << 20),
        ahead_bytes_(program.number("prefetch_mib") << 20),
        shared_(program, kernels.shared, {shared_threads_, kept_bytes_},
                program.number("max_cluster")) {
    if (!kernels.registers) return;
    row_threads_ = program.number("row_threads");
    chunks_per_thread_ = program.number("chunks_per_thread");
    registers_.emplace(program, kernels.registers, BlockShape{row_threads_, 0},
                       kernels.registers_may_cluster ? program.number("max_cluster") : 1);
  }

  void launch(Args args) const {
    // A row that starts within a chunk may reach into one more.
    const bool aligned = is_aligned(args);
    const i64 chunks = ceil_div(args.cols, types_.chunk_cols()) + !aligned;
    const i64 row_bytes = chunks * types_.chunk_bytes();
    args.first_evicted_row = args.rows - min<i64>(args.rows, evicted_bytes_ / row_bytes);
    args.rows_ahead = ahead_bytes_ / row_bytes;

    if (aligned && registers_) {
      const i64 threads = ceil_div(chunks, chunks_per_thread_);
      const int ctas = registers_->ctas_for(ceil_div(threads, row_threads_));
      if (threads <= ctas * row_threads_)
        return registers_->launch(ctas, block_of(ceil_div(threads, ctas), ctas), args);
    }

    // Where a cluster's CTAs are smaller, an SM holds more of them.
    const int ctas = shared_.ctas_for(ceil_div(row_bytes, slice_bytes_));
    const i64 slice = ceil_div(chunks, ctas), least_chunks = ctas > 1 ? 8 : 4;
    BlockShape block = block_of(min<i64>(ceil_div(slice, least_chunks), shared_threads_), ctas);
    const int step_bytes = block.threads * block.teams * types_.chunk_bytes();
    args.kept_chunks = min<i64>(ceil_div(slice, block.threads), kept_bytes_ / step_bytes);
    // Where a part is read again, the L2 is left to that part.
    if (args.kept_chunks * block.threads < slice) args.first_evicted_row = args.rows_ahead = 0;
    block.shared_bytes = args.kept_chunks * step_bytes;
    shared_.launch(ctas, block, args);
  }

 private:
  static constexpr int kStaticBytes = 4096;   // of shared memory, at most
  static constexpr int kNarrowThreads = 128;  // of a CTA that holds several rows

  bool is_aligned(const Args& args) const {
    const int cols = types_.chunk_cols();
    const auto fits = [&](const StridedRows& rows, Dtype dtype) {
      return u64(rows.data) % (cols * bytes_of(dtype)) == 0 && rows.stride % cols == 0;
    };
    return args.cols % cols == 0 && fits(args.inputs[0], types_.dtypes[0]) &&
           fits(args.inputs[1], types_.dtypes[1]) && fits(args.out, types_.dtypes[0]);
  }

  // Whole warps for one row, or a power of two of a warp's lanes for each of several.
  static BlockShape block_of(int threads, int ctas) {
    if (threads > kWarpSize || ctas > 1) return {round_up(threads, kWarpSize), 0};
    int lanes = 1;
    while (lanes < threads) lanes *= 2;
    return {lanes, 0, kNarrowThreads / lanes};
  }

  InputTypes types_;
  int shared_threads_, slice_bytes_, kept_bytes_, evicted_bytes_, ahead_bytes_;
  int row_threads_ = 0, chunks_per_thread_ = 0;
  RowKernel<Args> shared_;
  std::optional<RowKernel<Args>> registers_;
};

}  // namespace cake::held
