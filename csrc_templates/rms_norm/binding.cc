// The binding of every form. reader.h lists its arguments.
#include "common/binding/binding.h"
#include "common/binding/cluster_kernel.h"
#include "rms_norm/reader.h"

namespace cake::rms_norm {

Form form_of(const Program& program) {
  const Dtype dtype = program.dtype("dtype");
  return {kind_named(program.word("kind").c_str()),
          program.flag("backward"),
          program.flag("adds"),
          format_named(program.word("format").c_str()),
          dtype,
          weight_named(program.word("weight").c_str(), dtype),
          program.flag("bias")};
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(Reader::arguments(form));
  const Args args = Reader(form, call).read();
  if (args.cols == 0 && !form.format.quantizes()) return {};
  return args;
}

Tile tile_of(const Program& program) {
  return {program.constant<u32>("tile_threads"),  program.constant<u32>("tile_chunks"),
          program.constant<u32>("tile_rows"),     program.constant<u32>("cluster"),
          program.constant<u32>("tile_resident"), program.flag("persistent")};
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        row_ahead_(program.flag("row_ahead")),
        teams_{form, program.constant<u32>("row_threads"),
               program.constant<u32>("chunks_per_thread")},
        tile_(tile_of(program).fitted(form)),
        resident_threads_(program.number("resident_threads")),
        multiprocessors_(CudaDevice(program).multiprocessors()),
        aligned_(program, "rms_norm_aligned", teams_.largest_block()),
        nested_(program, "rms_norm_nested", teams_.largest_block()),
        any_(program, "rms_norm_any", teams_.largest_block()),
        weight_grad_(program, "rms_norm_weight_grad", PartialSums::kBlock) {
    if (const int size = program.number("cluster"); size > 1) {
      clustered_.emplace(program, "rms_norm_cluster", teams_.block_in_cluster(kMaxCols, size),
                         size);
    }
    if (!tile_.exists()) return;
    const BlockShape largest = tile_.block(form, tile_.max_cols(form));
    if (tile_.ctas == 1) {
      tiled_.emplace(program, "rms_norm_tile", largest);
    } else {
      cluster_tiled_.emplace(program, "rms_norm_cluster_tile", largest, tile_.ctas);
    }
  }

  void launch(Args args) const {
    const PdlKernel<Args>& kernel = kernel_for(args);
    if (&kernel == &aligned_ && suits_tiles(args)) {
      const BlockShape block = tile_.block(form_, args.cols);
      const int per_sm = max<int>(tile_.resident / (block.threads * block.teams), 1);
      if (tiled_) return launch_tiles(*tiled_, block, multiprocessors_ * per_sm, args);
      if (const int clusters = cluster_tiled_->max_active_clusters())
        return launch_tiles(*cluster_tiled_, block, clusters, args);
    }
    const bool may_cluster = clustered_ && &kernel == &aligned_ && args.cols > 0;
    if (const int clusters = may_cluster ? clustered_->max_active_clusters() : 0) {
      const int size = clustered_->size();
      launch_rows(*clustered_, teams_.block_in_cluster(args.cols, size), size, clusters, args);
    } else {
      const BlockShape block = teams_.block(args.cols);
      const int per_sm = max(resident_threads_ / (block.threads * block.teams), 1);
      launch_rows(kernel, block, 1, multiprocessors_ * per_sm, args);
    }
    if (!args.workspace) return;
    const PartialSums sums = args.partial_sums(form_);
    weight_grad_.launch(sums.grid(), sums);
  }

 private:
  // Swizzled scales are padded to 128 rows. A few rows' CTAs would be slow to zero all that.
  static constexpr u64 kLeastPaddingCtas = 32;

  // An owner of rows is one CTA or a cluster of them, and the GPU holds `resident` owners.
  void launch_rows(const PdlKernel<Args>& kernel, BlockShape block, int ctas, u64 resident,
                   Args& args) const {
    u64 owners = ceil_div(args.rows, block.teams);  // of each group
    resident = max<u64>(resident / args.groups, 1);
    args.rows_ahead = row_ahead_ ? resident * block.teams : args.rows;
    if (form_.backward) {
      owners = args.partials =
          min(owners, args.workspace ? min<u64>(resident, args.partials) : resident);
    }
    if (owners == 0) return;
    if (form_.format.has_byte_scales()) owners = max(owners, kLeastPaddingCtas);
    kernel.launch({owners * args.groups * ctas}, block, args);
  }

  // Rows too few to give every SM a tile, as in decode, are done sooner by a team for each. Not so
  // in LayerNorm, whose teams wait for the weight and bias after their sums.
  bool suits_tiles(const Args& args) const {
    const u64 least_rows = form_.centers() ? 1 : multiprocessors_ * tile_.rows_per_cta();
    return tile_.exists() && args.cols > 0 && args.cols <= tile_.max_cols(form_) &&
           u64(args.rows) * args.groups >= least_rows;
  }

  void launch_tiles(const PdlKernel<Args>& kernel, BlockShape block, u64 resident,
                    Args& args) const {
    resident = max<u64>(resident / args.groups, 1);
    args.rows_ahead = resident * tile_.rows_per_cta();
    u64 owners = ceil_div(args.rows, tile_.rows_per_cta());
    if (tile_.persistent) owners = min(owners, resident);
    kernel.launch({owners * args.groups * tile_.ctas}, block, args);
  }

  const PdlKernel<Args>& kernel_for(const Args& args) const {
    u64 bits = u64(args.weight) | u64(args.bias) | u64(args.workspace);
    if (form_.format.has_byte_scales()) bits |= u64(args.scales);
    bool is_nested = false;
    for (const StridedRows* rows : {&args.x, &args.other, &args.grad, &args.out, &args.other_out}) {
      bits |= u64(rows->data) | (rows->stride | rows->gap) * bytes_of(form_.dtype);
      is_nested |= rows->gap != 0;
    }
    if (bits % 16 || args.cols % form_.chunk_cols()) return any_;
    return is_nested ? nested_ : aligned_;
  }

  Form form_;
  bool row_ahead_;
  Teams teams_;
  Tile tile_;
  int resident_threads_, multiprocessors_;
  PdlKernel<Args> aligned_, nested_, any_;
  std::optional<PdlKernel<Args>> tiled_;
  std::optional<ClusterKernel<Args>> clustered_, cluster_tiled_;
  PdlKernel<PartialSums> weight_grad_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::rms_norm
