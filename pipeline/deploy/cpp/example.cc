// Load a model, list its inputs and outputs, run it, and time it.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "npy.h"
#include "tvmp.h"

namespace {

constexpr char kUsage[] =
    "usage: example MODEL.tvmp [--device auto|cpu|cuda[:N]] [--threads N] [--seed N] [--runs N]\n"
    "                          [--input FILE.npy]... [--output FILE.npy]...\n"
    "Inputs and outputs are in the model's order. Without --input, the model is given zeros.";

struct Arguments {
  std::string model;
  tvmp::Options options;
  int runs = 10;
  std::vector<std::string> inputs, outputs;
};

int WholeNumber(const std::string& text) {
  if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != text.npos) {
    throw tvmp::InputError("\"" + text + "\" is not a whole number.\n" + kUsage);
  }
  return std::stoi(text);
}

Arguments Parse(int count, char** words) {
  Arguments arguments;
  for (int i = 1; i < count; i++) {
    const std::string word = words[i];
    const bool has_value = i + 1 < count;
    if (word == "--device" && has_value) {
      arguments.options.device = words[++i];
    } else if (word == "--threads" && has_value) {
      arguments.options.threads = WholeNumber(words[++i]);
    } else if (word == "--seed" && has_value) {
      arguments.options.seed = WholeNumber(words[++i]);
    } else if (word == "--runs" && has_value) {
      arguments.runs = WholeNumber(words[++i]);
    } else if (word == "--input" && has_value) {
      arguments.inputs.push_back(words[++i]);
    } else if (word == "--output" && has_value) {
      arguments.outputs.push_back(words[++i]);
    } else if (word[0] != '-' && arguments.model.empty()) {
      arguments.model = word;
    } else {
      throw tvmp::InputError("cannot use \"" + word + "\".\n" + kUsage);
    }
  }
  if (arguments.model.empty()) throw tvmp::InputError(std::string("name a model.\n") + kUsage);
  return arguments;
}

tvmp::Tensor Zeros(const tvmp::TensorSpec& spec) {
  tvmp::Tensor tensor{spec.dtype, {}, {}};
  for (const tvmp::Axis& axis : spec.shape) tensor.shape.push_back(axis.size < 0 ? 1 : axis.size);
  tensor.bytes.resize(tvmp::ByteSize(tensor.dtype, tensor.shape));
  return tensor;
}

void Time(const tvmp::Model& model, const std::vector<tvmp::TensorView>& inputs, int runs) {
  std::vector<double> times;
  for (int run = 0; run < runs; run++) {
    const auto start = std::chrono::steady_clock::now();
    model.Run(inputs);
    const auto elapsed = std::chrono::steady_clock::now() - start;
    times.push_back(std::chrono::duration<double, std::milli>(elapsed).count());
  }
  std::sort(times.begin(), times.end());
  std::printf("median %.3f ms, p90 %.3f ms, over %d runs%s\n", times[times.size() / 2],
              times[times.size() * 9 / 10], runs,
              model.device() == "emulator" ? " (this says nothing about a GPU's speed)" : "");
}

void Run(const Arguments& arguments) {
  const tvmp::Model model(arguments.model, arguments.options);
  for (const auto& spec : model.inputs()) std::printf("input  %s\n", Describe(spec).c_str());
  for (const auto& spec : model.outputs()) std::printf("output %s\n", Describe(spec).c_str());
  if (arguments.outputs.size() > model.outputs().size()) {
    throw tvmp::InputError("there are more --output files than outputs.\nName one for each.");
  }

  std::vector<tvmp::Tensor> data;
  for (const std::string& path : arguments.inputs) data.push_back(ReadNpy(path));
  if (data.empty()) {
    for (const auto& spec : model.inputs()) data.push_back(Zeros(spec));
  }
  const std::vector<tvmp::TensorView> inputs(data.begin(), data.end());

  const std::vector<tvmp::Tensor> outputs = model.Run(inputs);
  std::printf("ran on %s\n", model.device().c_str());
  for (size_t i = 0; i < arguments.outputs.size(); i++) WriteNpy(arguments.outputs[i], outputs[i]);
  if (arguments.runs > 0) Time(model, inputs, arguments.runs);
}

}  // namespace

int main(int count, char** words) {
  try {
    Run(Parse(count, words));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    // The same codes as tvm-pipeline's.
    if (dynamic_cast<const tvmp::InputError*>(&error)) return 2;
    if (dynamic_cast<const tvmp::ArtifactError*>(&error)) return 2;
    return dynamic_cast<const tvmp::DeviceError*>(&error) ? 3 : 4;
  }
}
