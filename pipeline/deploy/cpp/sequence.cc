// Steps a model that generates. As pipeline/runtime/generation/steps.py, for one row.

#include <algorithm>

#include "tvmp.h"

namespace tvmp {
namespace {

// A prompt is read in chunks, which bound the memory of its activations.
constexpr int64_t kChunkTokens = 256, kLeastCapacity = 512;

const Generation& GenerationOf(const Model& model) {
  if (model.generation()) return *model.generation();
  throw InputError("the model does not generate.\nCompile it with --task generate.");
}

bool HasEntry(const Model& model, const std::string& name) {
  const auto is_it = [&](const EntrySpec& entry) { return entry.name == name; };
  return std::any_of(model.entries().begin(), model.entries().end(), is_it);
}

Sizes FirstSizes(const Model& model) {
  const int64_t capacity = std::min(kLeastCapacity, GenerationOf(model).context_length);
  Sizes sizes;
  for (const TensorSpec& state : model.states()) {
    for (const Axis& axis : state.shape) {
      if (axis.name == "capacity") sizes[axis.name] = capacity;
    }
  }
  return sizes;
}

}  // namespace

Sequence::Sequence(const Model& model)
    : generation_(GenerationOf(model)),
      state_(model.NewState(FirstSizes(model))),
      prompt_entry_(HasEntry(model, "prompt") ? "prompt" : "decode"),
      step_entry_(HasEntry(model, "step") ? "step" : "decode") {
  needs_encoding_ = has_encoder_ = HasEntry(model, "encode");
}

void Sequence::Encode(const std::vector<TensorView>& inputs) {
  Reset();
  state_.Run(inputs, "encode");
  needs_encoding_ = false;
}

std::vector<float> Sequence::Append(const std::vector<int64_t>& tokens) {
  const int64_t end = length_ + tokens.size();
  const auto is_unknown = [&](int64_t id) { return id < 0 || id >= generation_.vocabulary_size; };
  if (needs_encoding_) throw InputError("nothing has been encoded yet.\nCall Encode() first.");
  if (tokens.empty() || std::any_of(tokens.begin(), tokens.end(), is_unknown)) {
    throw InputError("these are not tokens of the model.\nGive one or more, from 0 to " +
                     std::to_string(generation_.vocabulary_size - 1) + '.');
  }
  if (end > generation_.context_length) {
    throw InputError(std::to_string(end) + " tokens do not fit the model's context of " +
                     std::to_string(generation_.context_length) + ".\nReset() it, and give fewer.");
  }
  if (const Sizes sizes = state_.sizes(); sizes.count("capacity") && sizes.at("capacity") < end) {
    int64_t capacity = sizes.at("capacity");
    while (capacity < end) capacity *= 2;
    state_.Resize({{"capacity", std::min(capacity, generation_.context_length)}});
  }
  std::vector<Tensor> outputs;
  for (const int64_t* next = tokens.data(); length_ < end;) {
    const int64_t count = std::min(kChunkTokens, end - length_);
    outputs = state_.Run({{"int64", {1, count}, next}, {"int64", {1}, &length_}},
                         count > 1 ? prompt_entry_ : step_entry_);
    next += count, length_ += count;
  }
  const Tensor& logits = outputs.at(0);
  return {logits.data<float>(), logits.data<float>() + logits.bytes.size() / sizeof(float)};
}

void Sequence::Reset() {
  state_.Reset();
  length_ = 0, needs_encoding_ = has_encoder_;
}

}  // namespace tvmp
