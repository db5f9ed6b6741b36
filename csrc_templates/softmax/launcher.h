// Chooses how a row is held on a GPU, from its bytes.
#pragma once

#include <vector>

#include "common/binding/cluster_kernel.h"
#include "softmax/problem.h"

namespace cake::softmax {

struct Form {
  Kind kind;
  Dtype dtype;
  int inputs;
};

// The kernel has no `__cluster_dims__`. Each loaded copy is given a size, so one serves them all.
struct SizedClusterKernel : ClusterKernel<Args> {
  SizedClusterKernel(const Program& program, const char* name, BlockShape block, int size)
      : ClusterKernel(program, name, block, size), explicit_(program.flag("explicit_cluster")) {
    constexpr int kWidth = 11, kHeight = 12, kDepth = 13, kNonPortableSizeAllowed = 14;
    const auto set = [&](int attribute, int value) {
      cuda::driver().set_kernel_attribute(attribute, value, kernel_, device_.handle());
    };
    set(kNonPortableSizeAllowed, size > 8);
    if (explicit_) return;
    set(kWidth, size), set(kHeight, 1), set(kDepth, 1);
  }
  bool has_room() const { return explicit_ || max_active_clusters() > 0; }
  void launch(Grid grid, BlockShape block, Args args) const {
    args.log2_ctas = __builtin_ctz(size());
    if (!explicit_) return ClusterKernel::launch(grid, block, args);
    const cuda::LaunchAttribute attributes[]{{cuda::kLaunchProgrammatic, {1}}, {4, {size(), 1, 1}}};
    const cuda::LaunchConfig config{{u32(grid.x), 1, 1}, {block.threads, 1, 1}, block.shared_bytes, device_.current_stream(), attributes, 2};
    void* pointers[] = {&args};
    cuda::driver().launch(&config, kernel_, pointers, nullptr);
  }
  bool explicit_;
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
        part_(program.number("part")),
        cta_threads_(program.number("cta_threads")),
        registers_(program, "softmax_registers", {row_threads_, 0}),
        shared_(program, "softmax_shared", {shared_threads_, kept_bytes_}) {
    for (int size = 2; size <= program.number("max_cluster"); size *= 2)
      clusters_.emplace_back(program, part_ == 3 ? "softmax_registers" : "softmax_shared", part_ == 3 ? BlockShape{row_threads_, 0} : BlockShape{shared_threads_, kept_bytes_}, size);
  }

  void launch(Args args) const {
    // A row that starts within a chunk may reach into one more.
    const bool aligned = is_aligned(args);
    const i64 chunks = ceil_div(args.cols, chunk_cols_) + !aligned;
    const i64 row_bytes = chunks * kChunkBytes * inputs_;
    args.first_evicted_row = args.rows - min<i64>(args.rows, evicted_bytes_ / row_bytes);

    if (part_ != 2 && aligned && chunks <= row_threads_ * chunks_per_thread_) {
      const BlockShape block = teams_of(ceil_div(chunks, chunks_per_thread_));
      return registers_.launch({ceil_div(args.rows, block.teams)}, block, args);
    }
    if (part_ == 3) {
      for (const auto& each : clusters_) {
        if (chunks <= row_threads_ * chunks_per_thread_ * each.size())
          return each.launch({u64(args.rows) * each.size()}, {row_threads_, 0}, args);
      }
      fail("ValueError", "too wide");
    }

    const SizedClusterKernel* const cluster = cluster_for(row_bytes);
    const int ctas = cluster ? cluster->size() : 1;
    const i64 slice = ceil_div(chunks, ctas);
    BlockShape block = teams_of(min<i64>(ceil_div(slice, kLeastChunks), shared_threads_));
    const int step_bytes = block.threads * block.teams * inputs_ * kChunkBytes;
    args.kept_chunks = min<i64>(ceil_div(slice, block.threads), kept_bytes_ / step_bytes);
    args.rows_ahead = ahead_bytes_ / row_bytes;
    block.shared_bytes = args.kept_chunks * step_bytes;
    if (cluster) return cluster->launch({u64(args.rows) * ctas}, block, args);
    shared_.launch({ceil_div(args.rows, block.teams)}, block, args);
  }

 private:
  static constexpr int kStaticBytes = 2048;  // of shared memory, at most
  static constexpr int kLeastChunks = 4;     // that a thread keeps in shared memory

  bool is_aligned(const Args& args) const {
    const auto fits = [&](const StridedRows& rows) {
      return u64(rows.data) % kChunkBytes == 0 && rows.stride % chunk_cols_ == 0;
    };
    return args.cols % chunk_cols_ == 0 && fits(args.inputs[0]) && fits(args.inputs[1]) &&
           fits(args.out);
  }

  // Whole warps for one row, or a power of two of a warp's lanes for each of several.
  BlockShape teams_of(int threads) const {
    if (threads > kWarpSize) return {round_up(threads, kWarpSize), 0};
    int lanes = 1;
    while (lanes < threads) lanes *= 2;
    return {lanes, 0, cta_threads_ / lanes};
  }

  // The smallest whose slices are small enough, or else the largest that has room to run. A row
  // that is one slice gets none.
  const SizedClusterKernel* cluster_for(i64 row_bytes) const {
    const SizedClusterKernel* chosen = nullptr;
    for (const SizedClusterKernel& each : clusters_) {
      if (row_bytes <= i64(slice_bytes_) * each.size() / 2 || !each.has_room()) break;
      chosen = &each;
    }
    return chosen;
  }

  int inputs_, chunk_cols_, row_threads_, chunks_per_thread_, shared_threads_;
  int slice_bytes_, kept_bytes_, evicted_bytes_, ahead_bytes_, part_, cta_threads_;
  PdlKernel<Args> registers_, shared_;
  std::vector<SizedClusterKernel> clusters_;
};

}  // namespace cake::softmax
