// The binding of every form. call.h lists its arguments.
#include <optional>

#include "common/launcher.h"
#include "gated_act/call.h"
#include "gated_act/geometry.h"

namespace cake::gated_act {
namespace {

class CudaKernels {
 public:
  CudaKernels(const Program& program, Form form)
      : form_(form),
        tile_(checked_tile(program, form)),
        walk_{program.constant<u32>("row_threads"), program.constant<u32>("chunks_per_thread")},
        by_fit_{{program, "gated_act_whole", block()},
                {program, "gated_act_aligned", block()},
                {program, "gated_act_any", block()}} {
    const BlockShape warp_a_row{kRowsPerSumCta * kWarpSize, 0};
    if (form.sums_rows()) sum_rows_.emplace(program, "gated_act_sum_rows", warp_a_row);
  }

  void launch(const Args& args) const {
    const u64 rows = u64(args.matrices(form_)) * args.rows;
    if (form_.format.scope == Scope::kRow) {
      const Fit fit = is_aligned(form_, args) ? Fit::kAligned : Fit::kAny;
      by_fit_[int(fit)].launch({rows}, walk_.block(form_, args.cols), args);
    } else if (args.cols > 0) {
      by_fit_[int(tile_.fit(form_, args))].launch(tile_.grid(form_, args), args);
    }
    if (args.row_weights_grad) sum_rows_->launch({ceil_div(rows, kRowsPerSumCta)}, args);
  }

 private:
  static Tile checked_tile(const Program& program, Form form) {
    const auto param = [&](const char* name) { return program.constant<int>(name); };
    const Tile tile{param("tile_rows"),       param("tile_cols"), param("rows_per_thread"),
                    param("cols_per_thread"), param("batches"),   param("band_tiles")};
    if (const char* broken_rule = tile.broken_rule(form)) {
      fail("RouteError", "a tile of %d x %d with %d rows a thread is impossible: %s", tile.rows,
           tile.cols, tile.rows_per_thread, broken_rule);
    }
    return tile;
  }

  BlockShape block() const {
    return form_.format.scope == Scope::kRow ? walk_.largest_block() : tile_.block(form_);
  }

  Form form_;
  Tile tile_;
  RowWalk walk_;
  CudaKernel<Args> by_fit_[3];
  std::optional<CudaKernel<Args>> sum_rows_;
};

class Binding {
 public:
  explicit Binding(const Program& program)
      : form_(form_of(program)),
        adjusted_(program.constant<bool>("adjusted")),
        device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      cuda_.emplace(program, form_);
    } else {
      cpu_.emplace(program, "gated_act");
    }
  }

  void operator()(tvm::ffi::PackedArgs values) const {
    const Args args = Call(form_, adjusted_, device_, values).args();
    if (args.rows == 0 || args.matrices(form_) == 0) return;
    cuda_ ? cuda_->launch(args) : cpu_->launch(args);
  }

 private:
  static Form form_of(const Program& program) {
    const auto name = [&](const char* of) { return program.constant<tvm::ffi::String>(of); };
    const auto flag = [&](const char* of) { return program.constant<bool>(of); };
    return {stage_named(name("stage").c_str()),
            format_named(name("format").c_str()),
            flag("rowwise"),
            flag("colwise"),
            dtype_named(name("dtype").c_str()),
            flag("interleaved"),
            flag("weighted"),
            flag("skip_padding")};
  }

  Form form_;
  bool adjusted_;
  DLDevice device_;
  std::optional<CudaKernels> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace
}  // namespace cake::gated_act

CAKE_EXPORT_BINDING(cake::gated_act::Binding)
