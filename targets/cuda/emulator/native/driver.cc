// The CUDA driver and runtime calls that TVM and our own runtime make. Work is done at once, in the
// order of the calls, so streams and events have nothing to wait for.

#include <mutex>
#include <numeric>

#include "device_memory.h"
#include "grid_runner.h"
#include "module_loader.h"

namespace {

// The driver and the runtime number these alike.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInsufficientDriver = 35,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kNoBinaryForGpu = 209,
  kNotFound = 500,
  kLaunchFailed = 719,
};

constexpr u32 kSharedPerBlock = 48 << 10;

// As written by environment.py.
struct Settings {
  int checked = 0, architecture = 90, devices = 1;
  size_t memory_bytes = size_t{16} << 30;
  int driver_version = 13000;

  Settings() {
    if (const char* text = getenv("TVM_PIPELINE_EMULATOR_GPU")) {
      sscanf(text, "%d %d %d %zu %d", &checked, &architecture, &devices, &memory_bytes,
             &driver_version);
    }
  }

  // The most shared memory that a block can have, static and dynamic together.
  u32 shared_opt_in() const {
    if (architecture < 80) return 64 << 10;
    if (architecture == 80 || architecture == 87) return 163 << 10;
    return (architecture >= 90 && architecture < 120 ? 227 : 99) << 10;
  }
};

struct Tally {
  std::string name;
  u64 launches;
  Counts counts;
};

struct State {
  Settings settings;
  std::mutex mutex;
  DeviceMemory memory;
  GridRunner runner;
  std::vector<Tally> tallies;
};

// Never destroyed: TVM frees device memory from its own static destructors.
State& state = *new State;
const Settings& settings = state.settings;
thread_local int current_device = 0;
thread_local char last_fault[1024];

struct LaunchConfig {
  Dim3 grid, block;
  u32 dynamic_shared;
};

int Fail(const std::string& message) {
  snprintf(last_fault, sizeof last_fault, "PTX emulator: %s", message.c_str());
  return kLaunchFailed;
}

const char* Describe(int status, bool as_name) {
  switch (status) {
    case kSuccess:
      return as_name ? "CUDA_SUCCESS" : "no error";
    case kInvalidValue:
      return as_name ? "CUDA_ERROR_INVALID_VALUE" : "invalid argument";
    case kOutOfMemory:
      return as_name ? "CUDA_ERROR_OUT_OF_MEMORY" : "out of memory";
    case kInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case kNoDevice:
      return as_name ? "CUDA_ERROR_NO_DEVICE" : "no CUDA-capable device is detected";
    case kInvalidDevice:
      return as_name ? "CUDA_ERROR_INVALID_DEVICE" : "invalid device ordinal";
    case kNoBinaryForGpu:
      return as_name ? "CUDA_ERROR_NO_BINARY_FOR_GPU"
                     : "no kernel image is available for execution on the device";
    case kNotFound:
      return as_name ? "CUDA_ERROR_NOT_FOUND" : "named symbol not found";
    default:
      return last_fault;
  }
}

int CheckDevice(int device) {
  return device >= 0 && device < settings.devices ? kSuccess : kInvalidDevice;
}

bool IsValid(const LaunchConfig& config, const Function& function) {
  const Dim3 grid = config.grid, block = config.block;
  const u64 threads = u64{block.x} * block.y * block.z;
  return threads > 0 && threads <= std::min(function.kernel->max_threads, 1024u) && block.z <= 64 &&
         grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.x < 1u << 31 && grid.y <= 65535 &&
         grid.z <= 65535;
}

Tally& TallyOf(const std::string& name) {
  for (Tally& tally : state.tallies) {
    if (tally.name == name) return tally;
  }
  return state.tallies.emplace_back(Tally{name, 0, {}});
}

bool IsAllocated(const void* start, size_t size) {
  const u64 address = reinterpret_cast<u64>(start);
  for (int device = 0; device < settings.devices; device++) {
    const Range range = state.memory.Find(device, address);
    if (range.size && address - range.start + size <= range.size) return true;
  }
  return size == 0;
}

}  // namespace

extern "C" {

// One line for each kernel launched since the last call. See counters.py.
const char* emulator_take_counts() {
  static std::string text;
  const std::lock_guard lock(state.mutex);
  text.clear();
  for (const auto& [name, launches, counts] : state.tallies)
    text += name + " " + std::to_string(launches) + Listed(counts) + "\n";
  state.tallies.clear();
  return text.c_str();
}

// Devices.

int cuInit(unsigned) { return settings.devices ? kSuccess : kNoDevice; }
int cuDriverGetVersion(int* version) { return *version = settings.driver_version, kSuccess; }
int cuDeviceGetCount(int* count) { return *count = settings.devices, kSuccess; }
int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cuDeviceGet(int* device, int index) { return *device = index, CheckDevice(index); }
int cudaGetDevice(int* device) { return *device = current_device, kSuccess; }

int cudaSetDevice(int device) {
  if (settings.driver_version < 13000) return kInsufficientDriver;
  if (CheckDevice(device) == kSuccess) current_device = device;
  return CheckDevice(device);
}

// A context is just its device's number, plus one.
int cuCtxGetCurrent(intptr_t* context) { return *context = current_device + 1, kSuccess; }
int cuCtxSetCurrent(intptr_t context) {
  return current_device = context ? context - 1 : 0, kSuccess;
}

int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "PTX emulator");
  return CheckDevice(device);
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return *bytes = settings.memory_bytes, CheckDevice(device);
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 1:
      *value = 1024;
      break;  // Threads in a block.
    case 8:
      *value = kSharedPerBlock;
      break;
    case 10:
      *value = 32;
      break;  // Threads in a warp.
    case 16:
      *value = 108;
      break;  // Multiprocessors.
    case 75:
      *value = settings.architecture / 10;
      break;
    case 76:
      *value = settings.architecture % 10;
      break;
    case 97:
      *value = settings.shared_opt_in();
      break;
    default:
      return Fail("device attribute " + std::to_string(attribute) + " is not emulated");
  }
  return CheckDevice(device);
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

// Memory.

int cudaMalloc(void** pointer, size_t size) {
  const std::lock_guard lock(state.mutex);
  *pointer = size ? state.memory.Allocate(current_device, size, settings.memory_bytes) : nullptr;
  return *pointer || size == 0 ? kSuccess : kOutOfMemory;
}

int cudaFree(void* pointer) {
  const std::lock_guard lock(state.mutex);
  return !pointer || state.memory.Free(pointer) ? kSuccess : kInvalidValue;
}

int cudaMallocHost(void** pointer, size_t size) {
  return posix_memalign(pointer, 256, size) == 0 ? kSuccess : kOutOfMemory;
}
int cudaFreeHost(void* pointer) { return free(pointer), kSuccess; }

int cudaMemGetInfo(size_t* available, size_t* total) {
  const std::lock_guard lock(state.mutex);
  *total = settings.memory_bytes;
  *available = *total - state.memory.Used(current_device);
  return kSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void* /*stream*/) {
  constexpr int kToDevice = 1, kFromDevice = 2;
  const std::lock_guard lock(state.mutex);
  if (kind <= (kToDevice | kFromDevice)) {
    if ((kind & kToDevice) && !IsAllocated(to, size)) return kInvalidValue;
    if ((kind & kFromDevice) && !IsAllocated(from, size)) return kInvalidValue;
  }
  memmove(to, from, size);
  return kSuccess;
}

// Kernels.

int cuModuleLoadData(Module** module, const char* image) {
  const std::string ptx = FindPtx(image);
  if (ptx.empty()) return Fail("the module holds no uncompressed PTX");
  if (PtxArchitecture(ptx) > settings.architecture) return kNoBinaryForGpu;
  Module kernels;
  const std::string error = LoadKernels(ptx, settings.checked, kSharedPerBlock, kernels);
  if (!error.empty()) return Fail(error);
  *module = new Module(std::move(kernels));
  return kSuccess;
}

int cuModuleUnload(Module* module) { return delete module, kSuccess; }

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const auto found = module->find(name);
  if (found == module->end()) return kNotFound;
  *function = &found->second;
  return kSuccess;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int kMaxDynamicShared = 8;
  if (attribute != kMaxDynamicShared)
    return Fail("function attribute " + std::to_string(attribute) + " is not emulated");
  const Kernel& kernel = *function->kernel;
  const u64 fixed =
      std::accumulate(kernel.shared_sizes, kernel.shared_sizes + kernel.shared_count, u64{0});
  if (value < 0 || fixed + value > settings.shared_opt_in()) return kInvalidValue;
  function->max_dynamic_shared = value;
  return kSuccess;
}

int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** arguments,
                     void**) {
  if (!IsValid(*config, *function)) return Fail(function->name + ": invalid launch configuration");
  if (config->dynamic_shared > function->max_dynamic_shared) {
    return Fail(
        function->name + ": invalid launch configuration: it asks for " +
        std::to_string(config->dynamic_shared) +
        " bytes of dynamic shared memory, and cuFuncSetAttribute has not raised its limit of " +
        std::to_string(function->max_dynamic_shared));
  }
  const std::lock_guard lock(state.mutex);
  const Launch launch{function->kernel, config->grid,  config->block,  config->dynamic_shared,
                      arguments,        &state.memory, current_device, settings.checked != 0};
  Tally& tally = TallyOf(function->name);
  tally.launches++;
  const std::string error = state.runner.Run(launch, tally.counts);
  return error.empty() ? kSuccess : Fail(function->name + ": " + error);
}

// Errors.

int cuGetErrorName(int status, const char** text) {
  return *text = Describe(status, true), kSuccess;
}
int cuGetErrorString(int status, const char** text) {
  return *text = Describe(status, false), kSuccess;
}
const char* cudaGetErrorName(int status) { return Describe(status, true); }
const char* cudaGetErrorString(int status) { return Describe(status, false); }

// Streams and events.

int cudaStreamCreate(void** stream) { return *stream = &state, kSuccess; }
int cudaStreamCreateWithFlags(void** stream, unsigned) { return cudaStreamCreate(stream); }
int cudaEventCreate(void** event) { return cudaStreamCreate(event); }

#define NOTHING_TO_DO(name) \
  int name() { return kSuccess; }
NOTHING_TO_DO(cudaEventDestroy)
NOTHING_TO_DO(cudaEventRecord)
NOTHING_TO_DO(cudaEventSynchronize)
NOTHING_TO_DO(cudaGetLastError)
NOTHING_TO_DO(cudaPeekAtLastError)
NOTHING_TO_DO(cudaStreamDestroy)
NOTHING_TO_DO(cudaStreamSynchronize)
NOTHING_TO_DO(cudaStreamWaitEvent)

// TVM's library needs these to load. Timing is refused for good: it would say nothing of a GPU.
#define NOT_EMULATED(name) \
  int name() { return Fail(#name " is not emulated"); }
NOT_EMULATED(cuTensorMapEncodeTiled)
NOT_EMULATED(cudaEventElapsedTime)
NOT_EMULATED(cudaGetDeviceProperties)
NOT_EMULATED(cudaGraphDestroy)
NOT_EMULATED(cudaGraphExecDestroy)
NOT_EMULATED(cudaGraphInstantiate)
NOT_EMULATED(cudaGraphLaunch)
NOT_EMULATED(cudaMemcpyPeerAsync)
NOT_EMULATED(cudaStreamBeginCapture)
NOT_EMULATED(cudaStreamEndCapture)
}
