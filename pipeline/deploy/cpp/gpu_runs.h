// Calls on a GPU: as CUDA graphs, by the replayer that is linked into the library, or else on the
// virtual machine. A part of model.cc.

#pragma once

#include <tvm/ffi/extra/c_env_api.h>

#include <optional>

#include "driver.h"
#include "program.h"

namespace tvmp {

// Hands calls to targets/cuda/host/replay/replayer.h, which says what its functions take.
class Replays {
 public:
  explicit Replays(const Program& program) {
    ffi::Module library = program.library().module;
    const auto create = library->GetFunction("tvmp.cuda.replayer", true);
    // Format 1 has no replayer.
    if (!create) return;
    const ffi::Module machine = program.NewMachine();
    cuda::Call("cuStreamSynchronize", nullptr);  // Other streams will read what was uploaded.
    const ffi::Array<ffi::Tensor> weights(program.weights().begin(), program.weights().end());
    auto replayer = (*create)(machine, program.device().device_id, weights).cast<ffi::Module>();
    prepare_ = replayer->GetFunction("prepare").value();
    run_ = replayer->GetFunction("run").value();
  }

  // Nothing if the call has to be made on the virtual machine.
  std::optional<std::vector<Tensor>> Run(const States& states, const States& updated,
                                         const std::vector<TensorView>& inputs) const {
    if (!run_.defined()) return std::nullopt;
    std::vector<ffi::Any> described;
    for (const ffi::Tensor& state : states) {
      described.insert(described.end(), {state.dtype(), ffi::Shape(state.shape())});
    }
    for (const TensorView& input : inputs) {
      described.insert(described.end(), {input.dtype, ffi::Shape(input.shape)});
    }
    const auto plan = Call(prepare_, described).as<ffi::Array<ffi::Any>>();
    if (!plan) return std::nullopt;
    std::vector<ffi::Any> call{(*plan)[0], nullptr, true};
    for (const ffi::Tensor& state : states) call.push_back(OnGpu(state));
    for (const TensorView& input : inputs) call.push_back(At(input.data));
    std::vector<Tensor> outputs;
    for (size_t i = 1; i < plan->size() - 2 * updated.size(); i += 2) {
      const auto dtype = (*plan)[i].cast<std::string>();
      const auto sizes = (*plan)[i + 1].cast<ffi::Shape>();
      const std::vector<int64_t> shape(sizes.begin(), sizes.end());
      outputs.push_back({dtype, shape, std::vector<std::byte>(ByteSize(dtype, shape))});
    }
    for (const Tensor& output : outputs) call.push_back(At(output.bytes.data()));
    for (const ffi::Tensor& state : updated) call.push_back(OnGpu(state));
    return Call(run_, call).cast<bool>() ? std::optional(std::move(outputs)) : std::nullopt;
  }

 private:
  static ffi::Any At(const void* on_host) { return const_cast<void*>(on_host); }
  static ffi::Any OnGpu(const ffi::Tensor& each) {
    return reinterpret_cast<int64_t>(each.data_ptr());
  }

  static ffi::Any Call(const ffi::Function& function, const std::vector<ffi::Any>& given) {
    const std::vector<ffi::AnyView> arguments(given.begin(), given.end());
    ffi::Any result;
    function.CallPacked(arguments.data(), arguments.size(), &result);
    return result;
  }

  ffi::Function prepare_, run_;
};

// TVM launches the calling thread's kernels in the default stream for as long as this lives.
class InDefaultStream {
 public:
  explicit InDefaultStream(int gpu) : gpu_(gpu) {
    TVMFFIEnvSetStream(kDLCUDA, gpu, nullptr, &before_);
  }
  InDefaultStream(const InDefaultStream&) = delete;
  ~InDefaultStream() { TVMFFIEnvSetStream(kDLCUDA, gpu_, before_, nullptr); }

 private:
  int gpu_;
  void* before_ = nullptr;
};

// The machine's pool of buffers, and its reading back, know of no stream but the default one.
inline std::vector<Tensor> RunOnGpuMachine(const Program& program, Machine& machine,
                                           const States& states,
                                           const std::vector<TensorView>& inputs) {
  const InDefaultStream in_use(program.device().device_id);
  machine.inputs.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); i++) Upload(inputs[i], program.device(), machine.inputs[i]);
  const auto call = [&] {
    // TVM lets a second thread launch a kernel before the first has raised its shared memory.
    const std::lock_guard lock(*program.library().launching);
    return program.Call(machine.main, states, machine.inputs);
  };
  std::vector<Tensor> outputs;
  for (const ffi::Tensor& result : program.Listed(call(), states))
    outputs.push_back(Downloaded(result));
  if (!states.empty()) cuda::Call("cuStreamSynchronize", nullptr);  // Any stream may use them next.
  return outputs;
}

}  // namespace tvmp
