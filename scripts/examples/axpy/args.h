#pragma once

#include "common/base.h"

namespace axpy {

struct Args {
  float alpha;
  const float *x, *y;
  float* out;
  cake::i64 size;
};

}  // namespace axpy
