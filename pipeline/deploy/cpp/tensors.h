// TVM's tensors, to and from the caller's. A part of model.cc.

#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/function.h>

#include <algorithm>

#include "tvmp.h"

namespace tvmp {

namespace ffi = tvm::ffi;

inline bool HasShape(const ffi::Tensor& tensor, const TensorView& view) {
  return tensor.defined() && std::equal(view.shape.begin(), view.shape.end(),
                                        tensor.shape().begin(), tensor.shape().end());
}

// A tensor in memory that belongs to someone else.
inline ffi::Tensor Borrowing(const TensorView& view, DLDevice device) {
  struct Borrowed {
    const void* data;
    void AllocData(DLTensor* tensor) { tensor->data = const_cast<void*>(data); }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAlloc(Borrowed{view.data}, ffi::Shape(view.shape),
                                  ffi::StringToDLDataType(view.dtype), device);
}

// Always a copy: a result may be a view of an input, a weight or another result.
inline Tensor CopyOf(const ffi::Tensor& result, const void* on_host) {
  const auto* start = static_cast<const std::byte*>(on_host);
  return {ffi::DLDataTypeToString(result.dtype()),
          {result.shape().begin(), result.shape().end()},
          {start, start + ffi::GetDataSize(result)}};
}

inline Tensor Downloaded(const ffi::Tensor& result) {
  static const auto& download =
      *new auto(ffi::Function::GetGlobalRequired("runtime.TVMTensorCopyToBytes"));
  std::vector<std::byte> bytes(ffi::GetDataSize(result));
  if (!bytes.empty()) download(result, static_cast<void*>(bytes.data()), bytes.size());
  return {ffi::DLDataTypeToString(result.dtype()),
          {result.shape().begin(), result.shape().end()},
          std::move(bytes)};
}

// TVM's runtime must be loaded.
inline ffi::Tensor Empty(const TensorView& like, DLDevice device) {
  static const auto& allocate =
      *new auto(ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope"));
  return allocate(ffi::Shape(like.shape), ffi::StringToDLDataType(like.dtype), device, nullptr)
      .cast<ffi::Tensor>();
}

// Reuses `tensor` if it has the right shape.
inline void Upload(const TensorView& view, DLDevice device, ffi::Tensor& tensor) {
  static const auto& upload =
      *new auto(ffi::Function::GetGlobalRequired("runtime.TVMTensorCopyFromBytes"));
  if (!HasShape(tensor, view)) tensor = Empty(view, device);
  if (const size_t bytes = ByteSize(view.dtype, view.shape)) {
    upload(tensor, const_cast<void*>(view.data), bytes);
  }
}

}  // namespace tvmp
