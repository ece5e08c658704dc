// One sequence's tensors, and the sizes of their axes. As pipeline/runtime/state/store.py. A part
// of model.cc.

#pragma once

#include <functional>

#include "entry.h"
#include "signature.h"
#include "state_tensor.h"

namespace tvmp {

// A tensor is made when it is first used.
class StateStore {
 public:
  // `bound` gives an entry point that is on the model's device.
  StateStore(const Archive& archive, const std::vector<StateInfo>& states,
             std::function<Entry&()> bound, const Sizes& sizes)
      : archive_(archive), states_(states), bound_(std::move(bound)) {
    CheckSizes(sizes);
    sizes_ = given_ = sizes;
  }

  const Sizes& sizes() const { return sizes_; }

  // Checks the call's inputs against the entry point and the sizes, and gives its states.
  States ForCall(const Manifest& entry, const std::vector<TensorView>& inputs) {
    CheckIsWhole();
    const size_t count = entry.state_names.size();
    std::vector<TensorSpec> specs(entry.inputs.begin() + count, entry.inputs.end());
    for (TensorSpec& spec : specs) spec.guards.clear();  // They may involve the states' own axes.
    CheckInputs(specs, inputs);
    Sizes sizes = sizes_;
    for (size_t i = 0; i < specs.size(); i++) AddSizes(specs[i], inputs[i].shape, sizes);
    std::vector<TensorView> all;
    for (const std::string& name : entry.state_names) {
      const TensorSpec& spec = Info(name).spec;
      all.push_back({spec.dtype, ShapeAt(spec, sizes), /*any data=*/this});
    }
    all.insert(all.end(), inputs.begin(), inputs.end());
    CheckInputs(entry.inputs, all);
    sizes_ = std::move(sizes);
    States states;
    for (const std::string& name : entry.state_names) states.push_back(TensorOf(name).tensor());
    return states;
  }

  void Spoil(const std::string& failure) { failure_ = failure.substr(0, failure.find('\n')); }

  void Reset() {
    if (sizes_ != given_) sizes_ = given_, tensors_.clear();
    for (auto& named : tensors_) {
      bound_().OnDevice([&] {
        named.second.Clear();
        Initialize(Info(named.first), named.second);
      });
    }
    failure_.reset();
  }

  void CopyFrom(const StateStore& source) {
    Fill(source, {}, "", {});
    given_ = source.given_;
  }

  void Resize(const Sizes& sizes) {
    CheckSizes(sizes);
    Fill(*this, sizes, "", {});
    for (const auto& [axis, size] : sizes) given_[axis] = size;
  }

  void Select(const std::vector<int64_t>& rows, const std::string& axis) {
    CheckSizes({{axis, 1}});
    const int64_t size = sizes_.count(axis) ? sizes_[axis] : 0, count = rows.size();
    const auto is_outside = [&](int64_t row) { return row < 0 || row >= size; };
    if (rows.empty() || std::any_of(rows.begin(), rows.end(), is_outside)) {
      throw InputError("cannot select these rows from \"" + axis + "\", whose size is " +
                       std::to_string(size) + ".\nGive one or more positions, counted from 0.");
    }
    Fill(*this, {{axis, count}}, axis, rows);
    if (given_.count(axis)) given_[axis] = count;
  }

  Tensor Read(const std::string& name) {
    CheckIsWhole();
    const StateTensor& tensor = TensorOf(name);
    Tensor copy;
    bound_().OnDevice([&] { copy = tensor.Read(); });
    return copy;
  }

  void Write(const std::string& name, const TensorView& value) {
    const TensorSpec& spec = Info(name).spec;
    CheckInputs({spec}, {value});
    Sizes sizes = sizes_;
    AddSizes(spec, value.shape, sizes);
    sizes_ = std::move(sizes);
    StateTensor& tensor = TensorOf(name);
    bound_().OnDevice([&] { tensor.Write(value.data); });
  }

 private:
  using Shape = std::vector<int64_t>;

  static bool HasAxis(const TensorSpec& spec, const std::string& name) {
    const auto is_it = [&](const Axis& axis) { return axis.size < 0 && axis.name == name; };
    return std::any_of(spec.shape.begin(), spec.shape.end(), is_it);
  }

  bool IsAxis(const std::string& name) const {
    const auto has_it = [&](const StateInfo& state) { return HasAxis(state.spec, name); };
    return std::any_of(states_.begin(), states_.end(), has_it);
  }

  void CheckSizes(const Sizes& sizes) const {
    for (const auto& [axis, size] : sizes) {
      if (!IsAxis(axis)) {
        throw InputError("the model's states have no axis \"" + axis + "\".\nSee Model::states().");
      }
      if (size < 1) {
        throw InputError(std::to_string(size) + " is not a size for \"" + axis +
                         "\".\nGive 1 or more.");
      }
    }
  }

  void CheckIsWhole() const {
    if (!failure_) return;
    throw InputError("the state is not valid, since a call failed while writing it: " + *failure_ +
                     "\nCall Reset(), or go on from a Copy() that was made before.");
  }

  const StateInfo& Info(const std::string& name) const {
    for (const StateInfo& state : states_) {
      if (state.spec.name == name) return state;
    }
    throw InputError("the model has no state \"" + name + "\".\nSee Model::states().");
  }

  void AddSizes(const TensorSpec& spec, const Shape& shape, Sizes& sizes) const {
    for (size_t i = 0; i < shape.size(); i++) {
      const std::string& axis = spec.shape[i].name;
      if (spec.shape[i].size >= 0 || !IsAxis(axis)) continue;
      if (const int64_t known = sizes.emplace(axis, shape[i]).first->second; known != shape[i]) {
        throw InputError("axis \"" + axis + "\" has size " + std::to_string(shape[i]) + " in \"" +
                         spec.name + "\", but " + std::to_string(known) +
                         " in the state.\nKeep the size, or else Reset() or Resize() the state.");
      }
    }
  }

  static Shape ShapeAt(const TensorSpec& spec, const Sizes& sizes) {
    Shape shape;
    for (const Axis& axis : spec.shape) {
      if (axis.size < 0 && !sizes.count(axis.name)) {
        throw InputError("axis \"" + axis.name + "\" of the state \"" + spec.name +
                         "\" has no size yet.\nGive it to NewState(), or first call an entry point "
                         "whose inputs have that axis.");
      }
      shape.push_back(axis.size < 0 ? sizes.at(axis.name) : axis.size);
    }
    return shape;
  }

  StateTensor& TensorOf(const std::string& name) {
    if (const auto found = tensors_.find(name); found != tensors_.end()) return found->second;
    const StateInfo& state = Info(name);
    return tensors_.emplace(name, NewTensor(state, ShapeAt(state.spec, sizes_))).first->second;
  }

  StateTensor NewTensor(const StateInfo& state, const Shape& shape) const {
    Entry& entry = bound_();
    std::optional<StateTensor> tensor;
    entry.OnDevice(
        [&] { Initialize(state, tensor.emplace(state.spec.dtype, shape, entry.device())); });
    return *std::move(tensor);
  }

  // The first value is broadcast to the tensor's shape.
  void Initialize(const StateInfo& state, StateTensor& cleared) const {
    if (!state.initial) return;
    const char* first = archive_.Find("weights.bin").content.data() + state.initial->offset;
    const Shape &shape = cleared.shape(), &stored = state.initial->shape;
    const size_t width = ByteSize(state.spec.dtype, {});
    std::vector<char> bytes(ByteSize(state.spec.dtype, shape));
    for (size_t i = 0; i < bytes.size() / width; i++) {
      size_t rest = i, place = 0, step = 1;
      for (size_t back = 1; back <= stored.size(); back++) {
        const size_t have = stored[stored.size() - back], want = shape[shape.size() - back];
        place += rest % want % have * step;
        rest /= want, step *= have;
      }
      std::memcpy(&bytes[i * width], first + place * width, width);
    }
    cleared.Write(bytes.data());
  }

  // Takes what fits these sizes of `source`, which may be this store, and along `axis` its `rows`.
  // After an error, nothing has changed.
  void Fill(const StateStore& source, Sizes sizes, const std::string& axis, const Shape& rows) {
    source.CheckIsWhole();
    sizes.insert(source.sizes_.begin(), source.sizes_.end());
    std::map<std::string, StateTensor> tensors;
    for (const auto& named : source.tensors_) {
      const StateInfo& state = Info(named.first);
      const Shape shape = ShapeAt(state.spec, sizes);
      if (&source == this && shape == named.second.shape() && !HasAxis(state.spec, axis)) {
        tensors.insert(named);
        continue;
      }
      StateTensor& target = tensors.emplace(named.first, NewTensor(state, shape)).first->second;
      bound_().OnDevice([&] { CopyPart(state, named.second, target, axis, rows); });
    }
    sizes_ = std::move(sizes), tensors_ = std::move(tensors);
  }

  static void CopyPart(const StateInfo& state, const StateTensor& source, StateTensor& target,
                       const std::string& axis, const Shape& rows) {
    const Shape &before = source.shape(), &after = target.shape();
    const auto is_selected = [&](size_t i) {
      return !rows.empty() && state.spec.shape[i].name == axis;
    };
    // From this axis on, nothing is selected, and only the first of them may change its size.
    size_t first = 0;
    for (size_t i = 0; i < after.size(); i++) {
      first = is_selected(i) ? i + 1 : before[i] != after[i] ? i : first;
    }
    const auto bytes_from = [&](const Shape& shape, size_t i) {
      return ByteSize(state.spec.dtype, {shape.begin() + i, shape.end()});
    };
    const size_t size = std::min(bytes_from(before, first), bytes_from(after, first));
    const std::function<void(size_t, size_t, size_t)> copy = [&](size_t i, size_t from, size_t to) {
      if (i == first) return target.CopyBytes(source, from, to, size, !state.initial);
      const int64_t count = is_selected(i) ? after[i] : std::min(before[i], after[i]);
      for (int64_t row = 0; row < count; row++) {
        copy(i + 1, from + (is_selected(i) ? rows[row] : row) * bytes_from(before, i + 1),
             to + row * bytes_from(after, i + 1));
      }
    };
    if (size > 0) copy(0, 0, 0);
    target.Finish();
  }

  const Archive& archive_;
  const std::vector<StateInfo>& states_;
  const std::function<Entry&()> bound_;
  // The sizes that the user chose, and those together with the ones that calls have brought.
  Sizes given_, sizes_;
  std::map<std::string, StateTensor> tensors_;
  std::optional<std::string> failure_;
};

}  // namespace tvmp
