// What this machine's processor and GPUs can run. Each function throws DeviceError.

#pragma once

#include <string>
#include <vector>

namespace tvmp {

// Refuses code that would not load here, or would die of an illegal instruction.
void CheckHost(const std::string& machine, const std::vector<std::string>& cpu_features);

// One for each core that the process may run on, within its container's quota.
int DefaultThreads();

struct Gpu {
  int index;
  bool is_emulated;
};

// The GPU with this index, or for -1 the first that is no older than the architecture.
Gpu ChooseGpu(int index, int oldest_architecture);

// TVM makes its GPU the thread's current one. The caller may be using another.
class CurrentGpuKept {
 public:
  CurrentGpuKept();
  CurrentGpuKept(const CurrentGpuKept&) = delete;
  ~CurrentGpuKept();

 private:
  void* context_ = nullptr;
};

}  // namespace tvmp
