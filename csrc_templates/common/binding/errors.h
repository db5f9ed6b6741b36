// How a binding raises a Python exception.
#pragma once

#include <tvm/ffi/error.h>

#include <cstdarg>
#include <cstdio>

#include "common/base.h"

namespace cake {

// `kind` is the exception's name: TypeError, ValueError or CakeJitError.
[[noreturn]] __attribute__((format(printf, 2, 3), cold)) inline void fail(const char* kind,
                                                                          const char* format, ...) {
  char message[4096];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw tvm::ffi::Error(kind, message, "");
}

inline void unknown_name(const char* kind, const char* name) {
  fail("ValueError", "there is no %s named %s", kind, name);
}

}  // namespace cake
