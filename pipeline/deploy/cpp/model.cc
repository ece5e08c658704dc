// The interface of Model and State. All that uses TVM's headers is compiled here, once.

#include <deque>

#include "entry.h"
#include "signature.h"
#include "state_store.h"
#include "tvmp.h"

namespace tvmp {
namespace {

constexpr int kMaxThreads = 1024;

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

}  // namespace

class Model::Implementation {
 public:
  Implementation(const std::string& path, const Options& options)
      : archive(path, options.share_weights), manifest(ReadManifest(archive)), seed(options.seed) {
    const int wanted_gpu = CheckOptions(options, manifest.kind);
    archive.Release("source/model.data");
    std::vector<const Entry*> earlier;
    const auto add = [&](const Manifest& own) {
      earlier.push_back(&entries.emplace_back(archive, own, options, wanted_gpu, earlier));
    };
    if (manifest.entries.empty()) add(manifest);
    for (const Manifest& own : manifest.entries) {
      add(own);
      entry_specs.push_back({own.name,
                             {own.inputs.begin() + own.state_names.size(), own.inputs.end()},
                             {own.outputs.begin(), own.outputs.end() - own.updated.size()}});
    }
    for (const StateInfo& state : manifest.states) state_specs.push_back(state.spec);
  }

  // Later entry points use the weights of earlier ones.
  ~Implementation() {
    while (!entries.empty()) entries.pop_back();
  }

  // Returns the first entry point.
  Entry& Bound() {
    for (Entry& entry : entries) entry.BindToGpu();
    return entries.front();
  }

  const Archive archive;
  const Manifest manifest;
  const int64_t seed;
  std::deque<Entry> entries;
  std::vector<EntrySpec> entry_specs;
  std::vector<TensorSpec> state_specs;
  std::atomic<int64_t> runs{0};
};

class State::Implementation {
 public:
  Implementation(std::shared_ptr<Model::Implementation> owner, const Sizes& sizes)
      : model(std::move(owner)),
        store(
            model->archive, model->manifest.states, [this]() -> Entry& { return model->Bound(); },
            sizes) {}

  std::vector<Tensor> Run(const std::vector<TensorView>& inputs, const std::string& name) {
    std::string names;
    for (size_t i = 0; i < model->entry_specs.size(); i++) {
      const EntrySpec& spec = model->entry_specs[i];
      names += (i ? ", \"" : "\"") + spec.name + '"';
      if (!name.empty() && name != spec.name) continue;
      Entry& entry = model->entries[i];
      const States states = store.ForCall(entry.manifest(), inputs);
      model->Bound();
      try {
        return entry.Run(states, inputs, model->seed, entry.manifest().uses_random ? runs++ : 0);
      } catch (const std::exception& error) {
        if (!entry.manifest().updated.empty()) store.Spoil(error.what());
        throw;
      }
    }
    throw InputError("the model has no entry point \"" + name + "\".\nIt has " + names + '.');
  }

  const std::shared_ptr<Model::Implementation> model;
  std::mutex mutex;  // Guards the rest.
  StateStore store;
  int64_t runs = 0;
};

Model::Model(const std::string& path, const Options& options)
    : implementation_(std::make_shared<Implementation>(path, options)) {
  if (!entries().empty()) own_state_ = NewState();
}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const std::vector<TensorSpec>& Model::inputs() const { return implementation_->manifest.inputs; }
const std::vector<TensorSpec>& Model::outputs() const { return implementation_->manifest.outputs; }
const std::vector<TensorSpec>& Model::states() const { return implementation_->state_specs; }
const std::vector<EntrySpec>& Model::entries() const { return implementation_->entry_specs; }
const std::string& Model::device() const { return implementation_->Bound().device_name(); }

const std::optional<Generation>& Model::generation() const {
  return implementation_->manifest.generation;
}

std::vector<Tensor> Model::Run(const std::vector<TensorView>& inputs) const {
  if (own_state_) return own_state_->Run(inputs);
  Implementation& model = *implementation_;
  CheckInputs(model.manifest.inputs, inputs);
  Entry& entry = model.Bound();
  return entry.Run({}, inputs, model.seed, model.manifest.uses_random ? model.runs++ : 0);
}

State Model::NewState(const Sizes& sizes) const {
  if (entries().empty()) throw InputError("the model keeps no state between calls.\nCall Run().");
  return State(std::make_unique<State::Implementation>(implementation_, sizes));
}

void Model::Reset() const {
  if (own_state_) own_state_->Reset();
}

State::State(std::unique_ptr<Implementation> implementation)
    : implementation_(std::move(implementation)) {}
State::State(State&&) noexcept = default;
State& State::operator=(State&&) noexcept = default;
State::~State() = default;

std::vector<Tensor> State::Run(const std::vector<TensorView>& inputs, const std::string& entry) {
  const std::lock_guard lock(implementation_->mutex);
  return implementation_->Run(inputs, entry);
}

Sizes State::sizes() const {
  const std::lock_guard lock(implementation_->mutex);
  return implementation_->store.sizes();
}

void State::Reset() {
  const std::lock_guard lock(implementation_->mutex);
  implementation_->store.Reset();
}

State State::Copy() const {
  const std::lock_guard lock(implementation_->mutex);
  auto copy = std::make_unique<Implementation>(implementation_->model, Sizes());
  copy->store.CopyFrom(implementation_->store);
  return State(std::move(copy));
}

void State::Resize(const Sizes& sizes) {
  const std::lock_guard lock(implementation_->mutex);
  implementation_->store.Resize(sizes);
}

void State::Select(const std::vector<int64_t>& rows, const std::string& axis) {
  const std::lock_guard lock(implementation_->mutex);
  implementation_->store.Select(rows, axis);
}

Tensor State::Read(const std::string& name) const {
  const std::lock_guard lock(implementation_->mutex);
  return implementation_->store.Read(name);
}

void State::Write(const std::string& name, const TensorView& value) {
  const std::lock_guard lock(implementation_->mutex);
  implementation_->store.Write(name, value);
}

}  // namespace tvmp
