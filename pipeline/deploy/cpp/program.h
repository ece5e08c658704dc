// One plan's library and weights on a device, and the virtual machines that run them. A part of
// model.cc.

#pragma once

#include <map>
#include <tuple>

#include "libraries.h"
#include "manifest.h"
#include "tensors.h"
#include "weights.h"

namespace tvmp {

// The first inputs of an entry point, which stay on its device.
using States = std::vector<ffi::Tensor>;

class Program {
 public:
  Program(const Archive& archive, const Manifest& manifest, bool shares_weights)
      : archive_(archive), manifest_(manifest), shares_weights_(shares_weights) {}

  // It may be called again, for another plan. `siblings` are the model's earlier entry points,
  // which lend their weights and must outlive this.
  void Load(const Code& chosen, DLDevice device, const std::vector<const Program*>& siblings) {
    device_ = device;
    table_ = &chosen.weights;
    const std::string_view code = archive_.Find(chosen.member).content;
    library_ = &LoadModelLibrary(chosen.checksum, code, OnGpu());
    release_unused_ = ffi::Function::GetGlobalRequired("vm.builtin.memory_manager.clear");
    LoadWeights(siblings);
    DeriveWeights(chosen);
  }

  bool is_loaded() const { return library_ != nullptr; }
  const ModelLibrary& library() const { return *library_; }
  const std::vector<ffi::Tensor>& weights() const { return weights_; }
  DLDevice device() const { return device_; }

  ffi::Module NewMachine() const {
    ffi::Module executable = library_->module;
    auto machine =
        executable->GetFunction("vm_load_executable", true).value()().cast<ffi::Module>();
    const ffi::Function initialize = machine->GetFunction("vm_initialization").value();
    // The last device is the host, for shape arithmetic.
    if (OnGpu()) {
      initialize(int{kDLCUDA}, device_.device_id, kPooledAllocator, int{kDLCPU}, 0,
                 kPooledAllocator);
    } else {
      initialize(int{kDLCPU}, 0, kPooledAllocator);
    }
    return machine;
  }

  ffi::Any Call(const ffi::Function& main, const States& states,
                const std::vector<ffi::Tensor>& inputs) const {
    std::vector<ffi::AnyView> arguments(states.begin(), states.end());
    arguments.insert(arguments.end(), inputs.begin(), inputs.end());
    arguments.insert(arguments.end(), weights_.begin(), weights_.end());
    ffi::Any results;
    main.CallPacked(arguments.data(), arguments.size(), &results);
    return results;
  }

  // The states that a call has updated in place. A probe gives none, and gets them as results.
  States Updated(const States& states) const {
    States updated;
    if (states.empty()) return updated;
    for (const size_t position : manifest_.updated) updated.push_back(states[position]);
    return updated;
  }

  // The results that are for the caller.
  std::vector<ffi::Tensor> Listed(const ffi::Any& results, const States& states) const {
    const size_t count = manifest_.outputs.size() - (states.empty() ? 0 : manifest_.updated.size());
    if (manifest_.outputs.size() == 1) return std::vector(count, results.cast<ffi::Tensor>());
    const auto each = results.cast<ffi::Array<ffi::Tensor>>();
    return {each.begin(), each.begin() + count};
  }

  // Frees the buffers that TVM's pool keeps for later runs.
  void ReleaseUnused() const { release_unused_(); }

  std::vector<ffi::Tensor> TakeWeights() { return std::exchange(weights_, {}); }

 private:
  static constexpr int kPooledAllocator = 2;
  // Vector kernels assume that every tensor starts on this boundary.
  static constexpr size_t kAlignment = 64;

  bool OnGpu() const { return device_.device_type == kDLCUDA; }

  bool IsMadeOnCpu(const Weight& weight) const {
    return !weight.derived_by.empty() || (!weight.moves.empty() && !OnGpu());
  }

  static auto KeyOf(const Weight& weight) {
    return std::tuple(weight.offset, weight.moves, weight.dtype,
                      ByteSize(weight.dtype, weight.shape));
  }

  // Each is uploaded once, however many layers and entry points use it.
  void LoadWeights(const std::vector<const Program*>& siblings) {
    weights_.clear();  // An earlier attempt may have run out of memory.
    std::map<decltype(KeyOf(Weight())), const void*> known;
    for (const Program* sibling : siblings) {
      for (size_t i = 0; i < sibling->weights_.size(); i++) {
        const Weight& weight = (*sibling->table_)[i];
        if (weight.derived_by.empty()) known[KeyOf(weight)] = sibling->weights_[i].data_ptr();
      }
    }
    const char* start = archive_.Find("weights.bin").content.data();
    for (const Weight& weight : *table_) {
      const auto& [dtype, shape, offset, moves, derived_by, source] = weight;
      ffi::Tensor& tensor = weights_.emplace_back();
      if (IsMadeOnCpu(weight)) continue;
      // A file that another zip tool has repacked is whole, but no longer aligned.
      const bool is_aligned = reinterpret_cast<uintptr_t>(start + offset) % kAlignment == 0;
      if (const auto found = known.find(KeyOf(weight)); found != known.end()) {
        tensor = TensorAt(found->second, weight);
      } else if (!moves.empty()) {
        Upload({dtype, shape, Rearranged(archive_, weight).data()}, device_, tensor);
      } else if (OnGpu() || !is_aligned) {
        Upload({dtype, shape, start + offset}, device_, tensor);
      } else {
        tensor = TensorAt(start + offset, weight);
      }
      known.emplace(KeyOf(weight), tensor.data_ptr());
    }
  }

  ffi::Tensor TensorAt(const void* start, const Weight& weight) const {
    return Borrowing({weight.dtype, weight.shape, start}, device_);
  }

  // Those that are not stored lie in one block of memory, in their order.
  void DeriveWeights(const Code& code) {
    std::map<size_t, size_t> offsets;
    size_t size = 0;
    for (size_t i = 0; i < code.weights.size(); i++) {
      if (!IsMadeOnCpu(code.weights[i])) continue;
      offsets[i] = size;
      const size_t bytes = ByteSize(code.weights[i].dtype, code.weights[i].shape);
      size += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    }
    if (size == 0) return;
    const auto derive = [&](char* memory) {
      ffi::Module module = library_->module;
      for (const auto& [position, offset] : offsets) {
        const Weight& weight = code.weights[position];
        if (!weight.moves.empty()) {
          const std::vector<char> bytes = Rearranged(archive_, weight);
          std::copy(bytes.begin(), bytes.end(), memory + offset);
          continue;
        }
        const auto function = module->GetFunction(weight.derived_by, true);
        if (!function) archive_.RefuseAsDamaged("its library lacks " + weight.derived_by);
        function.value()(weights_[weight.source], TensorAt(memory + offset, weight));
      }
    };
    const std::string key = code.checksum + '-' + manifest_.weights_checksum;
    if (shares_weights_) derived_ = SharedWeights(key, size, derive);
    if (!derived_) derived_ = PrivateWeights(size, derive);
    for (const auto& [position, offset] : offsets) {
      weights_[position] = TensorAt(derived_.get() + offset, code.weights[position]);
    }
  }

  const Archive& archive_;
  const Manifest& manifest_;
  const bool shares_weights_;
  DLDevice device_{kDLCPU, 0};
  const ModelLibrary* library_ = nullptr;
  const std::vector<Weight>* table_ = nullptr;
  ffi::Function release_unused_;
  Memory derived_;
  std::vector<ffi::Tensor> weights_;
};

// What one call at a time uses: a virtual machine, and buffers for the inputs.
struct Machine {
  explicit Machine(const Program& program)
      : module(program.NewMachine()), main(module->GetFunction("main").value()) {}

  ffi::Module module;
  ffi::Function main;
  std::vector<ffi::Tensor> inputs;
};

}  // namespace tvmp
