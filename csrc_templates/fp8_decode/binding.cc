// The binding of every form. common/binding/fp8_gemm.h lists their arguments.
#include "common/binding/binding.h"
#include "common/binding/fp8_gemm.h"
#include "common/gemm/streaming.h"

namespace cake::fp8_decode {

using Args = gemm::Fp8Args;

std::optional<Args> read(const gemm::Fp8Form& form, Call& call) {
  return gemm::Fp8Reader(form, call, true).read();
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const gemm::Fp8Form& form)
      : grouped_(form.grouped),
        share_{form.is_gate_up(), program.number("row_tiles"), program.number("token_tiles"),
               program.number("slices"), program.number("warps")},
        of_codes_(program, "fp8_decode_codes", share_.block()),
        of_values_(program, "fp8_decode_values", share_.block()) {}

  void launch(const Args& args) const {
    Grid grid = share_.grid(args.mlp);
    if (grouped_) grid.y = args.order.most_strips(share_.tokens());
    (args.scales.a.data ? of_codes_ : of_values_).launch(grid, args);
  }

 private:
  bool grouped_;
  gemm::Share share_;
  PdlKernel<Args> of_codes_, of_values_;
};

CAKE_EXPORT_BINDING(Binding<gemm::fp8_form_of, read, CudaLauncher>)

}  // namespace cake::fp8_decode
