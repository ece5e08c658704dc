// Load and run a .tvmp artifact from C++17, on the CPU or on an NVIDIA GPU.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace tvmp {

// The base of all that this library throws. The message names the cause and the remedy.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
// The file is unreadable or damaged, or is from another release.
struct ArtifactError : Error {
  using Error::Error;
};
// The inputs or the options do not fit the model. A loaded model stays usable.
struct InputError : Error {
  using Error::Error;
};
// The machine or its GPU cannot run the model.
struct DeviceError : Error {
  using Error::Error;
};

// A dynamic axis has a name, and the size -1. Axes of one name must have one size.
struct Axis {
  int64_t size;
  std::string name;
};

// An operator and its operands; or without operands, the axis `name`, or else the `number`.
struct Term {
  std::string name;
  double number = 0;
  std::vector<Term> operands;
};

// A condition on dynamic axes, which Run checks. `text` is such as "steps <= 128".
struct Guard {
  Term condition;
  std::string text;
  std::string origin;
};

// `dtype` is numpy's name for the type, such as "float32".
struct TensorSpec {
  std::string name;
  std::string dtype;
  std::vector<Axis> shape;
  std::vector<Guard> guards = {};
};

// The caller's data, in the host's memory, compact and in row-major order.
struct TensorView {
  std::string dtype;
  std::vector<int64_t> shape;
  const void* data;
};

// The same, with memory of its own.
struct Tensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;

  template <typename T>
  const T* data() const {
    return reinterpret_cast<const T*>(bytes.data());
  }
  operator TensorView() const { return {dtype, shape, bytes.data()}; }
};

struct Options {
  std::string device = "auto";  // auto, cpu, cuda or cuda:N.
  int threads = 0;              // For the CPU. 0 is one for each core.
  int64_t seed = 0;             // For the model's random operators.
  // Maps the file, so that processes share its memory. Nothing may then write into that file.
  bool share_weights = false;
};

// One of the ways into a model that has states.
struct EntrySpec {
  std::string name;
  std::vector<TensorSpec> inputs, outputs;
};

// What a model that was compiled with --task generate says about its tokens. An encoder-decoder's
// answer follows its `start_tokens`.
struct Generation {
  int64_t vocabulary_size, context_length;
  std::vector<int64_t> start_tokens, end_tokens;
};

// Of dynamic axes, by name.
using Sizes = std::map<std::string, int64_t>;

// The tensors that a model keeps from one call to the next, for one sequence of calls. They stay on
// the model's device. Its calls run one at a time, so give each thread its own.
class State {
 public:
  State(State&&) noexcept;
  State& operator=(State&&) noexcept;
  ~State();

  // As Model::Run, for this entry point or else the first. If a call fails after it has begun to
  // write, later ones throw InputError until Reset().
  std::vector<Tensor> Run(const std::vector<TensorView>& inputs, const std::string& entry = "");

  // As far as they were given, or calls have shown them.
  Sizes sizes() const;
  // Goes back to the first values. Sizes that came from calls are forgotten.
  void Reset();
  // An independent state with the same values.
  State Copy() const;
  // Values that fit stay, and new places have the first value.
  void Resize(const Sizes& sizes);
  // Keeps these positions along an axis, in this order. A position may be given twice.
  void Select(const std::vector<int64_t>& rows, const std::string& axis = "batch");
  Tensor Read(const std::string& name) const;
  void Write(const std::string& name, const TensorView& value);

 private:
  friend class Model;
  class Implementation;
  explicit State(std::unique_ptr<Implementation> implementation);
  std::unique_ptr<Implementation> implementation_;
};

class Model {
 public:
  // Checks the whole file before it loads any code. That code is native: trust the file.
  // CUDA is left alone until Run() or device(), so the program may fork before them.
  explicit Model(const std::string& path, const Options& options = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  const std::vector<TensorSpec>& inputs() const;
  const std::vector<TensorSpec>& outputs() const;
  // "cpu", "cuda:N" or "emulator".
  const std::string& device() const;

  // Takes the inputs in order, and returns the outputs in order. Any number of threads may call it.
  // A model with states runs its first entry point, on a state of its own.
  std::vector<Tensor> Run(const std::vector<TensorView>& inputs) const;

  // Both are empty for a model that keeps nothing between calls.
  const std::vector<TensorSpec>& states() const;
  const std::vector<EntrySpec>& entries() const;
  // An axis that `sizes` lacks takes its size from the first call whose inputs have it. The state
  // may outlive the model.
  State NewState(const Sizes& sizes = {}) const;
  // Returns the model's own state to its first values, if it has one.
  void Reset() const;

  const std::optional<Generation>& generation() const;

 private:
  friend class State;
  class Implementation;
  std::shared_ptr<Implementation> implementation_;
  mutable std::optional<State> own_state_;
};

// One sequence of tokens in a model that was compiled with --task generate. Its cache grows as
// needed. It is for one thread at a time, and any number of them may share a model.
class Sequence {
 public:
  explicit Sequence(const Model& model);

  // Starts an encoder-decoder's sequence anew. `inputs` are those of its entry point "encode".
  void Encode(const std::vector<TensorView>& inputs);
  // Reads a prompt, or one more token. Returns the logits of the token that follows.
  std::vector<float> Append(const std::vector<int64_t>& tokens);
  // Forgets all tokens, and whatever was encoded.
  void Reset();
  int64_t length() const { return length_; }

 private:
  Generation generation_;
  State state_;
  std::string prompt_entry_, step_entry_;
  int64_t length_ = 0;
  bool needs_encoding_ = false, has_encoder_ = false;
};

// The bytes that a compact tensor takes.
size_t ByteSize(const std::string& dtype, const std::vector<int64_t>& shape);

// Such as `"x" float32[batch, 3] where batch <= 8`.
std::string Describe(const TensorSpec& spec);

}  // namespace tvmp
