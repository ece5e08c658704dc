// Run an artifact's library on TVM's virtual machine.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <set>

#include "libraries.h"
#include "machine.h"
#include "manifest.h"
#include "signature.h"
#include "tvmp.h"

namespace tvmp {
namespace {

namespace ffi = tvm::ffi;

constexpr int kPooledAllocator = 2, kMaxThreads = 1024;
// Vector kernels assume that every tensor starts on this boundary.
constexpr size_t kAlignment = 64;
// TVM's pool keeps freed buffers by size, so ever-changing shapes would grow it without end.
constexpr size_t kShapesKept = 16;
// A model's own checks put their complaint between these, inside TVM's message.
constexpr std::string_view kCheckStart = "<check>", kCheckEnd = "</check>";

// What one call at a time uses: a virtual machine, and buffers for the inputs.
struct Context {
  ffi::Module machine;
  ffi::Function main;
  std::vector<ffi::Tensor> inputs;
};

// Lets a tensor use memory that belongs to someone else.
struct Borrowed {
  const void* data;
  void AllocData(DLTensor* tensor) { tensor->data = const_cast<void*>(data); }
  void FreeData(DLTensor*) {}
};

// The calling thread's kernels run on `pool` for as long as this lives. A GPU has no pool.
class PoolInUse {
 public:
  PoolInUse(void (*use)(void*), void* pool) : use_(use) {
    if (use_) use_(pool);
  }
  ~PoolInUse() {
    if (use_) use_(nullptr);
  }

 private:
  void (*use_)(void*);
};

// Returns the GPU's index, or -1 for any.
int CheckOptions(const Options& options, const std::string& target_kind) {
  if (options.threads < 0 || options.threads > kMaxThreads || options.seed < 0) {
    throw InputError("an option is out of range.\nUse 0 to 1024 threads, and a seed of 0 or more.");
  }
  const std::string& device = options.device;
  const bool is_numbered = device.rfind("cuda:", 0) == 0 && device.size() > 5 &&
                           device.size() < 9 &&
                           device.find_first_not_of("0123456789", 5) == std::string::npos;
  if (device != "auto" && (is_numbered ? "cuda" : device) != target_kind) {
    throw InputError("a model built for " + target_kind + " cannot run on device \"" + device +
                     "\".\nUse auto, or " + (target_kind == "cpu" ? "cpu." : "cuda or cuda:N."));
  }
  return is_numbered ? std::stoi(device.substr(5)) : -1;
}

[[noreturn]] void Explain(const ffi::Error& error, const std::string& device) {
  std::string message = error.message();
  const size_t start = message.find(kCheckStart), end = message.rfind(kCheckEnd);
  if (start != std::string::npos && end != std::string::npos) {
    const size_t first = start + kCheckStart.size();
    throw InputError("the inputs do not suit " + message.substr(first, end - first) +
                     ".\nCheck their sizes and values.");
  }
  // After a failed launch, TVM appends the module's whole source.
  message = message.substr(0, message.find("\n//"));
  if (message.find("ErrorContext") != std::string::npos) {
    throw InputError("the inputs' shapes do not suit the model: " + message +
                     "\nCheck their sizes.");
  }
  if (device != "cpu") throw DeviceError(device + " failed: " + message);
  throw Error("the model failed while running on the CPU: " + message);
}

}  // namespace

class Model::Implementation {
 public:
  Implementation(const std::string& path, const Options& options)
      : archive_(path), manifest_(ReadManifest(archive_)), seed_(options.seed) {
    const int index = CheckOptions(options, manifest_.kind);
    CheckHost(manifest_.machine, manifest_.cpu_features);
    if (manifest_.kind == "cuda") {
      const auto& built = manifest_.architectures;
      const Gpu gpu = ChooseGpu(index, *std::min_element(built.begin(), built.end()));
      device_ = {kDLCUDA, gpu.index};
      device_name_ = gpu.is_emulated ? "emulator" : "cuda:" + std::to_string(gpu.index);
    }
    OnDevice([&] {
      LoadCode();
      LoadWeights();
    });
    if (!OnGpu()) CreatePool(options.threads > 0 ? options.threads : DefaultThreads());
  }

  ~Implementation() {
    try {
      OnDevice([&] {
        idle_.clear();  // A virtual machine holds its last results.
        weights_.clear();
        release_unused_();
      });
    } catch (const Error&) {  // The driver may have shut down already, and freed it all.
    }
  }

  const Manifest& manifest() const { return manifest_; }
  const std::string& device() const { return device_name_; }

  std::vector<Tensor> Run(std::vector<TensorView> inputs) {
    CheckInputs(manifest_.inputs, inputs);
    const int64_t random_state[] = {seed_, manifest_.draws ? runs_++ : 0};
    if (manifest_.draws) inputs.push_back({"int64", {2}, random_state});
    std::vector<Tensor> outputs;
    OnDevice([&] {
      Context context = TakeContext();
      context.inputs.resize(inputs.size());
      for (size_t i = 0; i < inputs.size(); i++) Upload(inputs[i], context.inputs[i]);
      const ffi::Any results = Call(context);
      if (manifest_.outputs.size() == 1) {
        outputs.push_back(Download(results.cast<ffi::Tensor>()));
      } else {
        for (const ffi::Any& result : results.cast<ffi::Array<ffi::Any>>()) {
          outputs.push_back(Download(result.cast<ffi::Tensor>()));
        }
      }
      const std::lock_guard lock(mutex_);
      idle_.push_back(std::move(context));
      LimitPool(inputs, outputs);
    });
    return outputs;
  }

 private:
  bool OnGpu() const { return device_.device_type == kDLCUDA; }

  template <typename Work>
  void OnDevice(Work work) {
    std::optional<CurrentGpuKept> kept;
    if (OnGpu()) kept.emplace();
    try {
      work();
    } catch (const ffi::Error& error) {
      Explain(error, device_name_);
    }
  }

  void LoadCode() {
    LoadTvmRuntime(OnGpu());
    library_ = &LoadModelLibrary(manifest_.library_checksum, archive_.Find("library.so").content);
    allocate_ = ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope");
    upload_ = ffi::Function::GetGlobalRequired("runtime.TVMTensorCopyFromBytes");
    download_ = ffi::Function::GetGlobalRequired("runtime.TVMTensorCopyToBytes");
    release_unused_ = ffi::Function::GetGlobalRequired("vm.builtin.memory_manager.clear");
  }

  void LoadWeights() {
    const char* start = archive_.Find("weights.bin").content.data();
    for (const auto& [dtype, shape, offset] : manifest_.weights) {
      ffi::Tensor& tensor = weights_.emplace_back();
      // A file that another zip tool has repacked is whole, but no longer aligned.
      if (OnGpu() || reinterpret_cast<uintptr_t>(start + offset) % kAlignment != 0) {
        Upload({dtype, shape, start + offset}, tensor);
      } else {
        tensor = ffi::Tensor::FromNDAlloc(Borrowed{start + offset}, ffi::Shape(shape),
                                          ffi::StringToDLDataType(dtype), device_);
      }
    }
  }

  void CreatePool(int threads) {
    const auto symbol = [&](const char* name) {
      if (void* found = dlsym(library_->symbols, name)) return found;
      archive_.RefuseAsDamaged(std::string("its library lacks ") + name);
    };
    const auto create = reinterpret_cast<void* (*)(int)>(symbol("tvmp_pool_create"));
    const auto destroy = reinterpret_cast<void (*)(void*)>(symbol("tvmp_pool_destroy"));
    use_pool_ = reinterpret_cast<void (*)(void*)>(symbol("tvmp_pool_use"));
    pool_.reset(create(threads), destroy);
  }

  Context TakeContext() {
    if (const std::lock_guard lock(mutex_); !idle_.empty()) {
      Context context = std::move(idle_.back());
      idle_.pop_back();
      return context;
    }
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
    return {machine, machine->GetFunction("main").value(), {}};
  }

  ffi::Any Call(const Context& context) {
    std::vector<ffi::AnyView> arguments(context.inputs.begin(), context.inputs.end());
    arguments.insert(arguments.end(), weights_.begin(), weights_.end());
    const PoolInUse in_use(use_pool_, pool_.get());
    ffi::Any results;
    context.main.CallPacked(arguments.data(), arguments.size(), &results);
    return results;
  }

  // Reuses `tensor` if it has the right shape.
  void Upload(const TensorView& view, ffi::Tensor& tensor) {
    if (!tensor.defined() || !std::equal(view.shape.begin(), view.shape.end(),
                                         tensor.shape().begin(), tensor.shape().end())) {
      tensor =
          allocate_(ffi::Shape(view.shape), ffi::StringToDLDataType(view.dtype), device_, nullptr)
              .cast<ffi::Tensor>();
    }
    if (const size_t bytes = ByteSize(view.dtype, view.shape)) {
      upload_(tensor, const_cast<void*>(view.data), bytes);
    }
  }

  // Always a copy: a result may be a view of an input, a weight or another result.
  Tensor Download(const ffi::Tensor& result) {
    Tensor output;
    output.dtype = ffi::DLDataTypeToString(result.dtype());
    output.shape.assign(result.shape().begin(), result.shape().end());
    output.bytes.resize(ByteSize(output.dtype, output.shape));
    if (!output.bytes.empty()) {
      download_(result, static_cast<void*>(output.bytes.data()), output.bytes.size());
    }
    return output;
  }

  void LimitPool(const std::vector<TensorView>& inputs, const std::vector<Tensor>& outputs) {
    std::vector<int64_t> sizes;
    for (const auto& each : inputs) sizes.insert(sizes.end(), each.shape.begin(), each.shape.end());
    for (const auto& each : outputs)
      sizes.insert(sizes.end(), each.shape.begin(), each.shape.end());
    shapes_seen_.insert(std::move(sizes));
    if (shapes_seen_.size() > kShapesKept) {
      shapes_seen_.clear();
      release_unused_();
    }
  }

  const Archive archive_;
  const Manifest manifest_;
  const int64_t seed_;
  std::atomic<int64_t> runs_{0};
  DLDevice device_{kDLCPU, 0};
  std::string device_name_ = "cpu";
  const ModelLibrary* library_ = nullptr;
  ffi::Function allocate_, upload_, download_, release_unused_;
  std::vector<ffi::Tensor> weights_;
  std::shared_ptr<void> pool_;
  void (*use_pool_)(void*) = nullptr;

  std::mutex mutex_;  // Guards the next two.
  std::vector<Context> idle_;
  std::set<std::vector<int64_t>> shapes_seen_;
};

Model::Model(const std::string& path, const Options& options)
    : implementation_(std::make_unique<Implementation>(path, options)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const std::vector<TensorSpec>& Model::inputs() const { return implementation_->manifest().inputs; }

const std::vector<TensorSpec>& Model::outputs() const {
  return implementation_->manifest().outputs;
}

const std::string& Model::device() const { return implementation_->device(); }

std::vector<Tensor> Model::Run(const std::vector<TensorView>& inputs) const {
  return implementation_->Run(inputs);
}

}  // namespace tvmp
