// Streams, graphs and pinned memory, from CUDA's runtime library. A part of model.cc.

#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <memory>

#include "tvmp.h"

namespace tvmp::cuda {

// Each frees what it holds.
using Handle = std::shared_ptr<void>;
constexpr void* kDefaultStream = nullptr;
constexpr int kToDevice = 1, kToHost = 2;

// TVM's runtime has loaded the library. Nothing links to it, so a CPU's bundle can lack it.
template <typename Result, typename... Arguments>
Result Invoke(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

template <typename... Arguments>
void Call(const char* name, Arguments... arguments) {
  if (const int status = Invoke<int>(name, arguments...)) {
    Invoke<int>("cudaGetLastError");  // The program may take it for its own next launch's.
    throw DeviceError(std::string(name) +
                      " failed: " + Invoke<const char*>("cudaGetErrorString", status) +
                      ".\nCheck the GPU with nvidia-smi.");
  }
}

inline Handle Owned(void* handle, const char* destroy) {
  return {handle, [destroy](void* each) { each&& Invoke<int>(destroy, each); }};
}

template <typename... Arguments>
Handle Create(const char* name, const char* destroy, Arguments... arguments) {
  void* handle = nullptr;
  Call(name, &handle, arguments...);
  return Owned(handle, destroy);
}

inline Handle NewStream() {
  constexpr unsigned kNonBlocking = 1;
  return Create("cudaStreamCreateWithFlags", "cudaStreamDestroy", kNonBlocking);
}

inline void Wait(void* stream) { Call("cudaStreamSynchronize", stream); }

// An executable graph of what `launch` puts in the stream.
inline Handle Capture(void* stream, const std::function<void()>& launch) {
  constexpr int kThreadLocal = 1;
  Call("cudaStreamBeginCapture", stream, kThreadLocal);
  std::exception_ptr failure;
  try {
    launch();
  } catch (...) {
    failure = std::current_exception();
  }
  void* captured = nullptr;
  Call("cudaStreamEndCapture", stream, &captured);
  const Handle graph = Owned(captured, "cudaGraphDestroy");
  if (failure) std::rethrow_exception(failure);
  return Create("cudaGraphInstantiate", "cudaGraphExecDestroy", graph.get(), 0ull);
}

// Host memory that the GPU copies from and to by itself. It only grows.
class PinnedBuffer {
 public:
  void* Holding(size_t bytes) {
    if (bytes > capacity_) {
      const size_t grown = std::max(bytes, capacity_ * 3 / 2);
      memory_.reset(), capacity_ = 0;
      memory_ = Create("cudaMallocHost", "cudaFreeHost", grown), capacity_ = grown;
    }
    return memory_.get();
  }

 private:
  Handle memory_;
  size_t capacity_ = 0;
};

inline void Copy(void* to, const void* from, size_t bytes, int kind, void* stream) {
  if (bytes > 0) Call("cudaMemcpyAsync", to, from, bytes, kind, stream);
}

}  // namespace tvmp::cuda
