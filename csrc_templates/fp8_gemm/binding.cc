// The binding of every form. common/binding/fp8_gemm.h lists their arguments.
#include "common/binding/binding.h"
#include "common/binding/fp8_gemm.h"
#include "common/gemm/launcher.h"

namespace cake::fp8_gemm {

using Args = gemm::Fp8Args;

std::optional<Args> read(const gemm::Fp8Form& form, Call& call) {
  return gemm::Fp8Reader(form, call, false).read();
}

gemm::Tiling tiling_of(const Program& program, const gemm::Fp8Form& form) {
  gemm::Tiling tiling{form.b_layout(),
                      program.flag("ping_pong"),
                      program.number("consumer_rows"),
                      program.number("tile_cols"),
                      program.number("stages"),
                      program.number("cluster")};
  tiling.store_boxes = program.number("store_boxes");
  return tiling;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const gemm::Fp8Form& form)
      : form_(form), kernel_(program, "fp8_gemm_kernel", tiling_of(program, form)) {}

  void launch(Args args) const {
    kernel_.map_out(args.operands, args.mlp.out, args.size);
    if (form_.grouped) {
      kernel_.launch_grouped(args, form_.gathers());
    } else {
      kernel_.launch(args, args.mlp.x, args.mlp.weight);
    }
  }

 private:
  gemm::Fp8Form form_;
  gemm::Launcher<Args> kernel_;
};

CAKE_EXPORT_BINDING(Binding<gemm::fp8_form_of, read, CudaLauncher>)

}  // namespace cake::fp8_gemm
