#include "machine.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <set>

#include "tvmp.h"

namespace tvmp {
namespace {

// CUDA 13.0, which came with driver 580.
constexpr int kOldestDriver = 13000;
constexpr int kMajor = 75, kMinor = 76;

std::string FirstLine(const std::string& path, const std::string& start = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.compare(0, start.size(), start) == 0) return line;
  }
  return "";
}

// The driver is loaded at run time, so that one program also starts where there is none.
template <typename... Arguments>
int TryDriver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (function == nullptr) {
    throw DeviceError(
        "the model is built for CUDA, but no NVIDIA driver is installed.\n"
        "Run it on a machine with a GPU, or compile it with --target cpu.");
  }
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <typename... Arguments>
void CallDriver(const char* name, Arguments... arguments) {
  if (const int status = TryDriver(name, arguments...)) {
    const char* text = nullptr;
    TryDriver("cuGetErrorString", status, &text);
    throw DeviceError("the NVIDIA driver reports: " + (text ? text : std::to_string(status)) +
                      ".\nCheck nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
}

template <typename... Arguments>
int AskDriver(const char* name, Arguments... arguments) {
  int answer = 0;
  CallDriver(name, &answer, arguments...);
  return answer;
}

}  // namespace

void CheckHost(const std::string& machine, const std::vector<std::string>& cpu_features) {
  utsname host;
  uname(&host);
  if (machine != host.machine) {
    throw DeviceError("the model was built for " + machine + ", and this machine is " +
                      host.machine + ".\nCompile it on a machine of this kind.");
  }
  const char* label = machine == "x86_64" ? "flags" : "Features";
  const std::string present = FirstLine("/proc/cpuinfo", label) + ' ';
  for (const std::string& feature : cpu_features) {
    if (present.find(' ' + feature + ' ') == std::string::npos) {
      throw DeviceError("this processor lacks " + feature + ", which the model needs.\n" +
                        "Compile it for a lower level, such as --target cpu:x86-64-v2.");
    }
  }
}

int DefaultThreads() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  // A core's second hardware thread shares the same vector units, and adds nothing.
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const std::string number = std::to_string(cpu);
    const std::string siblings =
        FirstLine("/sys/devices/system/cpu/cpu" + number + "/topology/thread_siblings_list");
    cores.insert(siblings.empty() ? number : siblings);
  }
  std::string limit = FirstLine("/sys/fs/cgroup/cpu.max");
  if (limit.empty()) {
    limit = FirstLine("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") + ' ' +
            FirstLine("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
  }
  long quota = 0, period = 0;
  if (std::sscanf(limit.c_str(), "%ld %ld", &quota, &period) == 2 && quota > 0 && period > 0) {
    return std::min<long>(cores.size(), (quota + period - 1) / period);
  }
  return cores.size();
}

Gpu ChooseGpu(int index, int oldest_architecture) {
  if (AskDriver("cuDriverGetVersion") < kOldestDriver) {
    throw DeviceError("the NVIDIA driver is too old.\nInstall NVIDIA driver 580 or later.");
  }
  CallDriver("cuInit", 0u);
  const int count = AskDriver("cuDeviceGetCount");
  if (std::max(index, 0) >= count) {
    throw DeviceError("there is no cuda:" + std::to_string(std::max(index, 0)) +
                      ".\nThe driver finds " + std::to_string(count) + " GPUs.");
  }
  int architecture = 0;
  for (int each = std::max(index, 0); each < (index < 0 ? count : index + 1); each++) {
    const int handle = AskDriver("cuDeviceGet", each);
    architecture = 10 * AskDriver("cuDeviceGetAttribute", kMajor, handle) +
                   AskDriver("cuDeviceGetAttribute", kMinor, handle);
    if (architecture < oldest_architecture) continue;
    char name[256] = {};
    CallDriver("cuDeviceGetName", name, static_cast<int>(sizeof(name)), handle);
    return {each, name == std::string("PTX emulator")};
  }
  throw DeviceError("the GPU is too old to run the model.\nCompile it with --target cuda:sm_" +
                    std::to_string(architecture) + ".");
}

CurrentGpuKept::CurrentGpuKept() { CallDriver("cuCtxGetCurrent", &context_); }

CurrentGpuKept::~CurrentGpuKept() {
  if (context_ != nullptr) TryDriver("cuCtxSetCurrent", context_);
}

}  // namespace tvmp
