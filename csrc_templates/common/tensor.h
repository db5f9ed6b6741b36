// A binding's tensor arguments, and the checks that they must pass before a launch.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>

#include <cstdlib>
#include <initializer_list>
#include <string>

#include "common/binding/errors.h"

namespace cake {

constexpr DLDataType kFloat32{kDLFloat, 32, 1};
constexpr DLDataType kFloat16{kDLFloat, 16, 1};
constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};
constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1};
constexpr DLDataType kE8M0{kDLFloat8_e8m0fnu, 8, 1};
constexpr DLDataType kE2M1x2{kDLFloat4_e2m1fn, 4, 2};
constexpr DLDataType kInt32{kDLInt, 32, 1};
constexpr DLDataType kInt64{kDLInt, 64, 1};
constexpr DLDataType kUInt8{kDLUInt, 8, 1};

inline DLDataType dlpack_type(Dtype dtype) {
  return dtype == Dtype::kBf16 ? kBFloat16 : dtype == Dtype::kFp16 ? kFloat16 : kFloat32;
}

// A shape or strides: the leading dimensions of some tensor, if any, and up to three more.
class Dims {
 public:
  Dims(const int64_t* leading, int count) : leading_(leading), count_(count), tail_count_(0) {}
  Dims(const int64_t* leading, int count, i64 last)
      : leading_(leading), count_(count), tail_{last} {}
  Dims(i64 only) : Dims(nullptr, 0, only) {}
  Dims(i64 first, i64 last) : tail_{first, last}, tail_count_(2) {}
  Dims(i64 first, const Dims& rest)
      : tail_{first, rest[0], rest[rest.size() - 1]}, tail_count_(1 + rest.size()) {}

  int size() const { return count_ + tail_count_; }
  i64 operator[](int i) const { return i < count_ ? leading_[i] : tail_[i - count_]; }

  std::string str() const {
    std::string text = "[";
    for (int i = 0; i < size(); ++i) text += (i ? ", " : "") + std::to_string((*this)[i]);
    return text + "]";
  }

 private:
  const int64_t* leading_ = nullptr;
  int count_ = 0;
  i64 tail_[3];
  int tail_count_ = 1;
};

inline std::string device_name(DLDevice device) {
  if (device.device_type == kDLCPU) return "cpu";
  if (device.device_type == kDLCUDA) return "cuda:" + std::to_string(device.device_id);
  return "a device of DLPack type " + std::to_string(device.device_type);
}

// Rows with two levels of stride, in elements: `outer_rows` runs of `inner_rows`. Evenly spaced
// rows are one run.
struct NestedRows {
  i64 inner_rows, inner_stride, outer_rows, outer_stride;

  bool are_separate(i64 width) const {
    if (outer_rows == 1) return inner_stride >= width;
    if (outer_stride < inner_stride)
      return NestedRows{outer_rows, outer_stride, inner_rows, inner_stride}.are_separate(width);
    return inner_stride >= width && outer_stride >= (inner_rows - 1) * inner_stride + width;
  }
};

// A named tensor. Every `expect` raises an error that gives the name, what it is and what it must
// be.
class Tensor {
 public:
  Tensor(const char* name, tvm::ffi::AnyView value) : name_(name) {
    const auto tensor = value.try_cast<DLTensor*>();
    if (!tensor) fail("TypeError", "%s must be a tensor, got %s", name, value.GetTypeKey().c_str());
    tensor_ = *tensor;
  }

  const char* name() const { return name_; }
  DLDataType dtype() const { return tensor_->dtype; }
  int rank() const { return tensor_->ndim; }
  i64 size(int i) const { return tensor_->shape[i]; }
  i64 stride(int i) const {
    return tensor_->strides ? tensor_->strides[i] : product(i + 1, rank());
  }
  i64 width() const { return rank() ? size(rank() - 1) : 1; }
  i64 rows() const { return product(0, rank() - 1); }  // the leading dimensions, flattened
  i64 elements() const { return product(0, rank()); }
  bool empty() const { return elements() == 0; }
  Dims shape() const { return {tensor_->shape, rank()}; }
  Dims leading_shape() const { return {tensor_->shape, rank() - 1}; }
  Dims shape_with_width(i64 width) const { return {tensor_->shape, rank() - 1, width}; }

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<char*>(tensor_->data) + tensor_->byte_offset);
  }

  // Elements from one row to the next, once `expect_rows` has passed.
  i64 row_stride() const {
    for (int i = rank() - 2; i >= 0; --i) {
      if (tensor_->shape[i] > 1) return stride(i);
    }
    return width();
  }

  const Tensor& expect_device(DLDevice device) const {
    const DLDevice mine = tensor_->device;
    const bool same_index = device.device_type == kDLCPU || mine.device_id == device.device_id;
    if (mine.device_type != device.device_type || !same_index) {
      refuse("ValueError", "be on " + device_name(device), device_name(mine));
    }
    return *this;
  }

  const Tensor& expect_dtype(std::initializer_list<DLDataType> dtypes) const {
    for (const DLDataType& dtype : dtypes) {
      if (dtype == tensor_->dtype) return expect_aligned_elements();
    }
    std::string names;
    for (const DLDataType& dtype : dtypes) names += (names.empty() ? "" : " or ") + name_of(dtype);
    refuse("TypeError", "have dtype " + names, name_of(tensor_->dtype));
  }

  const Tensor& expect_min_rank(int least) const {
    if (rank() < least) {
      refuse("ValueError", "have at least " + std::to_string(least) + " dimensions", shape_str());
    }
    return *this;
  }

  const Tensor& expect_shape(const Dims& shape) const {
    bool matches = rank() == shape.size();
    for (int i = 0; matches && i < rank(); ++i) matches = tensor_->shape[i] == shape[i];
    if (!matches) refuse("ValueError", "have shape " + shape.str(), shape_str());
    return *this;
  }

  // The leading dimensions count as rows, and the last as columns.
  const Tensor& expect_at_most(int log2_rows, int log2_cols) const {
    if (rows() > 1ll << log2_rows || width() > 1ll << log2_cols) {
      const std::string rows = "2^" + std::to_string(log2_rows),
                        cols = "2^" + std::to_string(log2_cols);
      refuse_shape("at most " +
                   (rank() < 2 ? cols + " elements" : rows + " rows and " + cols + " columns"));
    }
    return *this;
  }

  // Rows are dense and evenly spaced; there may be gaps between them.
  const Tensor& expect_rows() const {
    if (row_stride() < 0 || !has_rows_every(row_stride())) {
      refuse("ValueError", "have dense, evenly spaced rows", strides_str());
    }
    return *this;
  }

  const Tensor& expect_separate_rows() const {
    if (expect_rows().row_stride() < width() && !empty()) {
      refuse("ValueError", "have rows that do not overlap", strides_str());
    }
    return *this;
  }

  NestedRows expect_nested_rows() const {
    NestedRows rows{1, row_stride(), 1, 0};
    if (empty()) return {1, width(), 1, 0};
    bool fits = width() == 1 || stride(rank() - 1) == 1;
    for (int i = rank() - 2; i >= 0; --i) {
      if (size(i) == 1) continue;
      if (rows.outer_rows == 1 && stride(i) == rows.inner_rows * rows.inner_stride) {
        rows.inner_rows *= size(i);
      } else {
        if (rows.outer_rows == 1) rows.outer_stride = stride(i);
        fits &= stride(i) == rows.outer_rows * rows.outer_stride;
        rows.outer_rows *= size(i);
      }
    }
    if (!fits || rows.inner_stride < 0 || rows.outer_stride < 0) {
      refuse("ValueError", "have dense rows, with at most two levels of stride", strides_str());
    }
    return rows;
  }

  const Tensor& expect_separate_nested_rows() const {
    if (!expect_nested_rows().are_separate(width())) {
      refuse("ValueError", "have rows that do not overlap", strides_str());
    }
    return *this;
  }

  // Rows are dense, and may lie anywhere.
  const Tensor& expect_dense_rows() const {
    bool fits = width() == 1 || stride(rank() - 1) == 1;
    for (int i = 0; i < rank(); ++i) fits &= stride(i) >= 0;
    if (!fits && !empty()) refuse("ValueError", "have a dense last dimension", strides_str());
    return *this;
  }

  // Each dimension steps past all that have a shorter stride.
  const Tensor& expect_separate_elements() const {
    for (int i = 0; i < rank() && !empty(); ++i) {
      i64 last = 0;
      for (int j = 0; j < rank(); ++j) {
        if (j != i && stride(j) <= stride(i)) last += (size(j) - 1) * stride(j);
      }
      if (size(i) > 1 && stride(i) <= last)
        refuse("ValueError", "have rows that do not overlap", strides_str());
    }
    return *this;
  }

  const Tensor& expect_contiguous() const {
    if (!has_rows_every(width())) refuse("ValueError", "be contiguous", strides_str());
    return *this;
  }

  const Tensor& expect_strides(const Dims& strides) const {
    for (int i = 0; i < rank() && !empty(); ++i) {
      if (tensor_->shape[i] > 1 && stride(i) != strides[i]) {
        refuse("ValueError", "have strides " + strides.str(), strides_str());
      }
    }
    return *this;
  }

  [[noreturn]] void refuse_shape(const std::string& must_have) const {
    refuse("ValueError", "have " + must_have, shape_str());
  }

  void expect_empty(const char* reason) const {
    if (!empty()) refuse("ValueError", std::string("be None or zero-size ") + reason, shape_str());
  }

  // Whether both are the same rows, once their shapes and rows have been checked.
  bool is(const Tensor& other) const {
    for (int i = 0; rank() == other.rank() && i < rank() - 1; ++i) {
      if (size(i) > 1 && size(i) == other.size(i) && stride(i) != other.stride(i)) return false;
    }
    return data<char>() == other.data<char>() && row_stride() == other.row_stride();
  }

  // Compares the ranges from first byte to last. Gaps count too, unless the two take turns, as the
  // slices of a fused QKV tensor do.
  bool overlaps(const Tensor& other) const {
    if (data<char>() >= other.end() || other.data<char>() >= end() || empty() || other.empty())
      return false;
    for (int i = 0; i < rank(); ++i) {
      const i64 period = stride(i) * element_bytes();
      if (size(i) == 1 || period <= 0) continue;
      const i64 turn = ((other.data<char>() - data<char>()) % period + period) % period;
      if (bytes_within(period) <= turn && other.bytes_within(period) <= period - turn) return false;
    }
    return true;
  }

 private:
  static std::string name_of(DLDataType dtype) { return tvm::ffi::DLDataTypeToString(dtype); }

  i64 product(int first, int last) const {
    i64 n = 1;
    for (int i = first; i < last; ++i) n *= tensor_->shape[i];
    return n;
  }

  int element_bytes() const { return tensor_->dtype.bits * tensor_->dtype.lanes / 8; }

  const char* end() const {
    i64 last = 0;
    for (int i = 0; i < rank(); ++i) last += (tensor_->shape[i] - 1) * stride(i);
    return data<char>() + (last + 1) * element_bytes();
  }

  // How far it reaches, leaving out the dimensions that step by whole periods.
  i64 bytes_within(i64 period) const {
    i64 bytes = element_bytes();
    for (int i = 0; i < rank(); ++i) {
      const i64 step = stride(i) * element_bytes();
      if (step % period) bytes += (size(i) - 1) * std::abs(step);
    }
    return bytes;
  }

  bool has_rows_every(i64 step) const {
    if (empty()) return true;
    for (int i = rank() - 2; i >= 0; step *= tensor_->shape[i--]) {
      if (tensor_->shape[i] > 1 && stride(i) != step) return false;
    }
    return width() == 1 || stride(rank() - 1) == 1;
  }

  const Tensor& expect_aligned_elements() const {
    if (reinterpret_cast<u64>(data<char>()) & (element_bytes() - 1)) {
      fail("ValueError", "%s must start at a multiple of %d bytes, got address %p", name_,
           element_bytes(), data<void>());
    }
    return *this;
  }

  std::string shape_str() const { return "shape " + shape().str(); }
  std::string strides_str() const {
    return "strides " + Dims(tensor_->strides, rank() - 1, stride(rank() - 1)).str();
  }

  [[noreturn]] void refuse(const char* kind, const std::string& must,
                           const std::string& got) const {
    fail(kind, "%s must %s, got %s", name_, must.c_str(), got.c_str());
  }

  const char* name_;
  const DLTensor* tensor_;
};

// Refuses an output that shares memory with an input or with another output.
class OverlapCheck {
 public:
  // Inputs may overlap each other, so they are added first.
  void add_input(const Tensor& input) {
    if (count_ == kMaxTensors)
      fail("CakeJitError", "a call may have at most %d tensors", kMaxTensors);
    seen_[count_++].tensor = input;
  }

  // `replaces` names an input that it may overlap.
  void add_output(const Tensor& output, const char* replaces = "") {
    for (int i = 0; i < count_; ++i) {
      if (output.overlaps(seen_[i].tensor) && !same(seen_[i].tensor.name(), replaces)) {
        fail("ValueError", "%s must not overlap %s in memory", output.name(),
             seen_[i].tensor.name());
      }
    }
    add_input(output);
  }

 private:
  static constexpr int kMaxTensors = 32;

  union Slot {
    Slot() {}
    Tensor tensor;
  } seen_[kMaxTensors];
  int count_ = 0;
};

}  // namespace cake
