// Called as (alpha, x, y, out).
#include <optional>

#include "args.h"
#include "common/launcher.h"
#include "common/tensor.h"

namespace axpy {

using namespace cake;

class Binding {
 public:
  explicit Binding(const Program& program) : device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      const int threads = program.constant<int>("threads");
      per_block_ = threads * program.constant<int>("per_thread");
      cuda_.emplace(program, "axpy_f32", BlockShape{threads, 0});
    } else {
      cpu_.emplace(program, "axpy_f32");
    }
  }

  void operator()(tvm::ffi::PackedArgs values) const {
    const auto alpha = values.size() == 4 ? values[0].try_cast<double>() : std::nullopt;
    if (!alpha) fail("TypeError", "expected a number alpha, then x, y and out");
    const Tensor x("x", values[1]), y("y", values[2]), out("out", values[3]);
    x.expect_min_rank(1);
    for (const Tensor& tensor : {x, y, out}) {
      tensor.expect_device(device_).expect_dtype({kFloat32});
      tensor.expect_shape(x.shape_with_width(x.width())).expect_contiguous();
    }
    OverlapCheck memory;
    memory.add_input(x);
    memory.add_input(y);
    memory.add_output(out);
    if (x.empty()) return;

    const Args args{float(*alpha), x.data<float>(), y.data<float>(), out.data<float>(),
                    x.rows() * x.width()};
    cuda_ ? cuda_->launch({u64(ceil_div(args.size, per_block_))}, args) : cpu_->launch(args);
  }

 private:
  DLDevice device_;
  int per_block_ = 0;
  std::optional<CudaKernel<Args>> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace axpy

CAKE_EXPORT_BINDING(axpy::Binding)
