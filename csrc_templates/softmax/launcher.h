// Chooses how a row is held on a GPU, from its bytes and its alignment.
#pragma once

#include "softmax/row_kernel.h"

namespace cake::softmax {

struct Form {
  Kind kind;
  Dtype dtype;
  int inputs;
};

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : inputs_(form.inputs),
        chunk_cols_(kChunkBytes / bytes_of(form.dtype)),
        row_threads_(program.number("row_threads")),
        chunks_per_thread_(program.number("chunks_per_thread")),
        shared_threads_(program.number("shared_threads")),
        slice_bytes_(program.number("slice_kib") << 10),
        kept_bytes_(min(program.number("kept_kib") << 10,
                        CudaDevice(program).max_shared_bytes() - kStaticBytes)),
        evicted_bytes_(program.number("evict_first_mib") << 20),
        ahead_bytes_(program.number("prefetch_mib") << 20),
        registers_(program, "softmax_registers", {row_threads_, 0},
                   program.flag("cluster_in_registers") ? program.number("max_cluster") : 1),
        shared_(program, "softmax_shared", {shared_threads_, kept_bytes_},
                program.number("max_cluster")) {}

  void launch(Args args) const {
    // A row that starts within a chunk may reach into one more.
    const bool aligned = is_aligned(args);
    const i64 chunks = ceil_div(args.cols, chunk_cols_) + !aligned;
    const i64 row_bytes = chunks * kChunkBytes * inputs_;
    args.first_evicted_row = args.rows - min<i64>(args.rows, evicted_bytes_ / row_bytes);
    args.rows_ahead = ahead_bytes_ / row_bytes;

    if (aligned) {
      const i64 threads = ceil_div(chunks, chunks_per_thread_);
      const int ctas = registers_.ctas_for(ceil_div(threads, row_threads_));
      if (threads <= ctas * row_threads_)
        return registers_.launch(ctas, block_of(ceil_div(threads, ctas), ctas), args);
    }

    // Where a cluster's CTAs are smaller, an SM holds more of them.
    const int ctas = shared_.ctas_for(ceil_div(row_bytes, slice_bytes_));
    const i64 slice = ceil_div(chunks, ctas), least_chunks = ctas > 1 ? 8 : 4;
    BlockShape block = block_of(min<i64>(ceil_div(slice, least_chunks), shared_threads_), ctas);
    const int step_bytes = block.threads * block.teams * inputs_ * kChunkBytes;
    args.kept_chunks = min<i64>(ceil_div(slice, block.threads), kept_bytes_ / step_bytes);
    block.shared_bytes = args.kept_chunks * step_bytes;
    shared_.launch(ctas, block, args);
  }

 private:
  static constexpr int kStaticBytes = 2048;   // of shared memory, at most
  static constexpr int kNarrowThreads = 128;  // of a CTA that holds several rows

  bool is_aligned(const Args& args) const {
    const auto fits = [&](const StridedRows& rows) {
      return u64(rows.data) % kChunkBytes == 0 && rows.stride % chunk_cols_ == 0;
    };
    return args.cols % chunk_cols_ == 0 && fits(args.inputs[0]) && fits(args.inputs[1]) &&
           fits(args.out);
  }

  // Whole warps for one row, or a power of two of a warp's lanes for each of several.
  static BlockShape block_of(int threads, int ctas) {
    if (threads > kWarpSize || ctas > 1) return {round_up(threads, kWarpSize), 0};
    int lanes = 1;
    while (lanes < threads) lanes *= 2;
    return {lanes, 0, kNarrowThreads / lanes};
  }

  int inputs_, chunk_cols_, row_threads_, chunks_per_thread_, shared_threads_;
  int slice_bytes_, kept_bytes_, evicted_bytes_, ahead_bytes_;
  RowKernel registers_, shared_;
};

}  // namespace cake::softmax
