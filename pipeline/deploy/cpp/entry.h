// One entry point, or a whole model that has only one: it binds to a device, and lends each call
// what it needs. A part of model.cc.

#pragma once

#include <atomic>
#include <cstdio>
#include <optional>
#include <set>
#include <utility>

#include "cpu_threads.h"
#include "failures.h"
#include "gpu_runs.h"
#include "gpus.h"
#include "machine.h"
#include "program.h"
#include "tvmp.h"

namespace tvmp {

class Entry {
 public:
  // `siblings` are the model's earlier entry points. They bind before it, and must outlive it.
  Entry(const Archive& archive, const Manifest& manifest, const Options& options, int wanted_gpu,
        std::vector<const Entry*> siblings)
      : manifest_(manifest),
        wanted_gpu_(wanted_gpu),
        program_(archive, manifest, options.share_weights) {
    for (const Entry* sibling : siblings) siblings_.push_back(&sibling->program_);
    CheckHost(manifest_.machine, manifest_.cpu_features);
    // A GPU waits for the first call, so that the program may fork until then.
    if (OnGpu()) {
      CheckDriver(manifest_.plans);
      return;
    }
    OnDevice([&] { program_.Load(manifest_.codes[0], {kDLCPU, 0}, siblings_); });
    pool_.emplace(archive, program_.library(),
                  options.threads > 0 ? options.threads : DefaultThreads(),
                  siblings.empty() ? nullptr : &*siblings[0]->pool_);
  }

  ~Entry() {
    if (!program_.is_loaded()) return;
    try {
      OnDevice([&] {
        if (OnGpu()) cuda::Call("cuStreamSynchronize", nullptr);
        replays_.reset();
        idle_.clear();  // A virtual machine holds its last results.
        program_.TakeWeights();
        program_.ReleaseUnused();
      });
    } catch (const Error&) {
      // After a fault or a fork, or at the exit, nothing can be freed. TVM's own runtime, which
      // format 1 uses, would abort.
      new auto(std::make_tuple(std::move(idle_), std::move(replays_), program_.TakeWeights()));
    }
  }

  const Manifest& manifest() const { return manifest_; }
  // These two are known once it is bound.
  const std::string& device_name() const { return device_name_; }
  DLDevice device() const { return program_.device(); }

  // The inputs have been checked. `run` counts the calls, for random operators.
  std::vector<Tensor> Run(const States& states, std::vector<TensorView> inputs, int64_t seed,
                          int64_t run) {
    const int64_t random_state[] = {seed, run};
    if (manifest_.uses_random) inputs.push_back({"int64", {2}, random_state});
    return Execute(states, inputs);
  }

  template <typename Work>
  void OnDevice(Work work) {
    std::optional<InContext> in_context;
    if (OnGpu()) in_context.emplace(gpu_);
    try {
      work();
    } catch (const ffi::Error& error) {
      Explain(error, device_name_);
    }
  }

  void BindToGpu() {
    if (!OnGpu() || is_bound_) return;
    const std::lock_guard lock(binding_);
    if (is_bound_) return;
    gpu_ = ChooseGpu(wanted_gpu_, manifest_.plans);
    device_name_ = gpu_.is_emulated() ? "emulator" : "cuda:" + std::to_string(gpu_.index);
    std::string fault = LoadAndProbe();
    // Code for one architecture alone has `wgmma`. The plan with `mma` can take its place.
    if (const auto spare = SparePlan(manifest_.plans, gpu_); spare && !fault.empty()) {
      gpu_.plan = *spare;
      if (LoadAndProbe().empty()) {
        std::fprintf(stderr,
                     "warning: %s runs a slower plan, because its own failed the probe: %s\n",
                     device_name_.c_str(), std::exchange(fault, "").c_str());
      }
    }
    if (!fault.empty()) {
      throw DeviceError("the model failed its probe on " + device_name_ +
                        ", so it will not run there: " + fault);
    }
    is_bound_ = true;
  }

 private:
  // TVM's pool keeps freed buffers by size, so ever-changing shapes would grow it without end.
  static constexpr size_t kShapesKept = 16;

  bool OnGpu() const { return manifest_.kind == "cuda"; }

  // Returns the probe's complaint, if it has one.
  std::string LoadAndProbe() {
    OnDevice([&] {
      replays_.reset();
      program_.Load(manifest_.codes[gpu_.plan], {kDLCUDA, gpu_.index}, siblings_);
      replays_.emplace(program_);
    });
    if (!manifest_.probe) return "";
    const std::string fault =
        ProbeFault(*manifest_.probe, gpu_, manifest_.codes[gpu_.plan].checksum,
                   [&](const std::vector<TensorView>& inputs) { return Execute({}, inputs); });
    OnDevice([&] {  // The model keeps no buffers for the probe's sizes.
      idle_.clear();
      replays_.emplace(program_);
      program_.ReleaseUnused();
    });
    return fault;
  }

  std::vector<Tensor> Execute(const States& states, const std::vector<TensorView>& inputs) {
    std::optional<std::vector<Tensor>> outputs;
    OnDevice([&] {
      if (OnGpu() && (outputs = replays_->Run(states, program_.Updated(states), inputs))) return;
      Machine machine = TakeMachine();
      outputs = OnGpu() ? RunOnGpuMachine(program_, machine, states, inputs)
                        : RunOnCpu(machine, states, inputs);
      const std::lock_guard lock(mutex_);
      idle_.push_back(std::move(machine));
      LimitPool(inputs, *outputs);
    });
    return *std::move(outputs);
  }

  std::vector<Tensor> RunOnCpu(Machine& machine, const States& states,
                               const std::vector<TensorView>& inputs) {
    machine.inputs.resize(inputs.size());
    for (size_t i = 0; i < inputs.size(); i++)
      Upload(inputs[i], program_.device(), machine.inputs[i]);
    const auto call = [&] {
      const ThreadPool::InUse in_use(*pool_);
      return program_.Call(machine.main, states, machine.inputs);
    };
    std::vector<Tensor> outputs;
    for (const ffi::Tensor& result : program_.Listed(call(), states)) {
      outputs.push_back(CopyOf(result, result.data_ptr()));
    }
    return outputs;
  }

  Machine TakeMachine() {
    if (const std::lock_guard lock(mutex_); !idle_.empty()) {
      Machine machine = std::move(idle_.back());
      idle_.pop_back();
      return machine;
    }
    return Machine(program_);
  }

  void LimitPool(const std::vector<TensorView>& inputs, const std::vector<Tensor>& outputs) {
    std::vector<int64_t> sizes;
    for (const auto& each : inputs) sizes.insert(sizes.end(), each.shape.begin(), each.shape.end());
    for (const auto& each : outputs)
      sizes.insert(sizes.end(), each.shape.begin(), each.shape.end());
    shapes_seen_.insert(std::move(sizes));
    if (shapes_seen_.size() > kShapesKept) {
      shapes_seen_.clear();
      program_.ReleaseUnused();
    }
  }

  const Manifest& manifest_;
  const int wanted_gpu_;
  std::vector<const Program*> siblings_;
  std::mutex binding_;
  std::atomic<bool> is_bound_{false};
  Gpu gpu_;
  std::string device_name_ = "cpu";
  Program program_;
  // It has the one or the other.
  std::optional<ThreadPool> pool_;
  std::optional<Replays> replays_;

  std::mutex mutex_;  // Guards the next two.
  std::vector<Machine> idle_;
  std::set<std::vector<int64_t>> shapes_seen_;
};

}  // namespace tvmp
