// The binding of every form. reader.h lists their arguments.
#include "common/binding/binding.h"
#include "common/gemm/launcher.h"
#include "common/gemm/streaming.h"
#include "moe_experts/reader.h"

namespace cake::moe_experts {

Form form_of(const Program& program) {
  return {stage_named(program.word("stage").c_str()), program.dtype("dtype"),
          program.flag("transposed"), program.flag("gated"), program.flag("interleaved")};
}

std::optional<Args> read(const Form& form, Call& call) { return Reader(form, call).read(); }

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        share_{form.stage == Stage::kGateUp, program.number("row_tiles"),
               program.number("token_tiles"), program.number("slices"), program.number("warps")} {
    const gemm::Tiling tiling{form.b_layout(),
                              program.flag("ping_pong"),
                              program.number("consumer_rows"),
                              program.number("tile_cols"),
                              program.number("stages"),
                              program.number("cluster")};
    if (program.flag("streams")) {
      streamed_.emplace(program, "moe_experts_streamed", share_.block());
    } else {
      tiled_.emplace(program, "moe_experts_tiled", tiling);
    }
  }

  void launch(const Args& args) const {
    if (streamed_) {
      streamed_->launch({share_.grid(args.mlp).x, args.order.most_strips(share_.tokens())}, args);
    } else if (form_.makes_weight_grad()) {
      launch_over_depth(args);
    } else {
      tiled_->launch_grouped(args, form_.gathers());
    }
  }

 private:
  void launch_over_depth(const Args& args) const {
    const u64 tiles = args.order.experts * tiled_->tiles(args.size);
    tiled_->launch(args, tiles, [&](gemm::Operands& operands) {
      // Layer i is the rows from row i on, so a box that starts above its layer begins with zeros.
      // Cutting boxes at their end would need a map that starts before the matrix, and TMA touches
      // a map's start for a box that is all outside.
      const Rows b = args.mlp.weight[0];
      constexpr int kRows = gemm::kBoxCols;
      operands.b[0] = gemm::map_of(b, kRows, args.size.n, kRows, args.size.k, b.stride);
    });
  }

  Form form_;
  gemm::Share share_;
  std::optional<PdlKernel<Args>> streamed_;
  std::optional<gemm::Launcher<Args>> tiled_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::moe_experts
