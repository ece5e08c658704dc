// What running needs of an artifact's manifest. See the manual's page on the artifact.
//
// This and the other headers that use TVM are parts of model.cc, so that TVM's headers are compiled
// once.

#pragma once

#include <tvm/ffi/extra/json.h>

#include <algorithm>
#include <cstring>

#include "archive.h"
#include "checksums.h"
#include "gpus.h"
#include "guards.h"
#include "probe.h"
#include "tvmp.h"

namespace tvmp {

constexpr int kFormatVersion = 2;
constexpr char kTvmSeries[] = "0.27";

struct Weight {
  std::string dtype;
  std::vector<int64_t> shape;
  size_t offset;
  // Empty, or as in WeightInfo of the Python runtime: rows, columns and the offset of the tables.
  std::vector<int64_t> moves;
  // If it is not stored: the library's function that makes it, of the weight at position `source`.
  std::string derived_by;
  size_t source;
};

// A library, and the weights that it takes.
struct Code {
  std::string member, checksum;
  std::vector<Weight> weights;
};

// Without an `initial` value, it starts as zeros.
struct StateInfo {
  TensorSpec spec;
  std::optional<Weight> initial;
};

// With `entries`, it describes the first as a caller sees it, and theirs say how to run them.
struct Manifest {
  std::vector<TensorSpec> inputs, outputs;
  bool uses_random = false;
  std::string kind, machine;
  std::vector<std::string> cpu_features;
  // For CUDA, one entry of `codes` for each of `plans`. The CPU has one, and no plans.
  std::vector<Plan> plans;
  std::vector<Code> codes;
  std::optional<Probe> probe;
  std::string weights_checksum;
  std::optional<Generation> generation;
  std::vector<StateInfo> states;
  std::vector<Manifest> entries;

  // Of an entry point: its name, the states that are its first inputs, and for each of its last
  // outputs the input whose memory takes it.
  std::string name;
  std::vector<std::string> state_names;
  std::vector<size_t> updated;
};

namespace json {

using tvm::ffi::json::Array;
using tvm::ffi::json::Object;
using tvm::ffi::json::Value;

inline Value At(const Value& object, const char* key) {
  return object.cast<Object>().at(tvm::ffi::String(key));
}

inline Value At(const Value& object, const char* key, const Value& otherwise) {
  return object.cast<Object>().Get(tvm::ffi::String(key)).value_or(otherwise);
}

// A list that is left out is empty.
inline Array ItemsOf(const Value& object, const char* key) {
  return At(object, key, Array()).cast<Array>();
}

template <typename T>
std::vector<T> ListOf(const Value& array) {
  std::vector<T> items;
  for (const Value& item : array.cast<Array>()) items.push_back(item.cast<T>());
  return items;
}

inline std::string Text(const Value& value) { return value.cast<std::string>(); }

}  // namespace json

inline Term ReadTerm(const json::Value& value) {
  if (const auto number = value.try_cast<double>()) return {"", *number, {}};
  const auto list = value.as<json::Array>();
  if (!list) return {json::Text(value), 0, {}};
  Term term{json::Text((*list)[0]), 0, {}};
  for (size_t i = 1; i < list->size(); i++) term.operands.push_back(ReadTerm((*list)[i]));
  if (!IsOperator(term.name, term.operands.size())) {
    TVM_FFI_THROW(ValueError) << "a guard has the unknown operator " << term.name;
  }
  return term;
}

inline std::vector<TensorSpec> ReadSpecs(const json::Value& list) {
  std::vector<TensorSpec> specs;
  for (const json::Value& entry : list.cast<json::Array>()) {
    TensorSpec spec{json::Text(json::At(entry, "name")), json::Text(json::At(entry, "dtype")), {}};
    for (const json::Value& size : json::At(entry, "shape").cast<json::Array>()) {
      const auto fixed = size.as<int64_t>();
      spec.shape.push_back(fixed ? Axis{*fixed, ""} : Axis{-1, json::Text(size)});
    }
    for (const json::Value& guard : json::ItemsOf(entry, "guards")) {
      spec.guards.push_back({ReadTerm(json::At(guard, "condition")),
                             json::Text(json::At(guard, "text")),
                             json::Text(json::At(guard, "origin"))});
    }
    specs.push_back(spec);
  }
  return specs;
}

inline void CheckVersions(const json::Value& root) {
  const int64_t format = json::At(root, "format_version").cast<int64_t>();
  if (format > kFormatVersion) {
    throw ArtifactError("the artifact has format version " + std::to_string(format) +
                        ", and this code reads up to " + std::to_string(kFormatVersion) +
                        ".\nBundle it with the release that compiled it.");
  }
  const std::string built_with =
      json::Text(json::At(json::At(root, "versions"), "apache-tvm", "unknown"));
  if (built_with != "unknown" && (built_with + '.').rfind(std::string(kTvmSeries) + '.', 0) != 0) {
    throw ArtifactError("the model was built with TVM " + built_with + ", and this code runs " +
                        kTvmSeries + ".\nRun `tvm-pipeline rebuild` on the artifact.");
  }
}

inline void CheckMembers(const Archive& archive, const json::Value& checksums) {
  for (const char* needed : {"library.so", "weights.bin"}) json::At(checksums, needed);
  for (const auto& [name, checksum] : checksums.cast<json::Object>()) {
    if (Sha256(archive.Find(json::Text(name)).content) != json::Text(checksum)) {
      archive.RefuseAsDamaged(json::Text(name) + " does not match its checksum");
    }
  }
}

inline std::vector<Plan> ReadPlans(const json::Value& target) {
  const auto architectures = [](const json::Value& owner) {
    return json::ListOf<int64_t>(json::At(owner, "architectures"));
  };
  std::vector<Plan> plans;
  for (const json::Value& plan : json::ItemsOf(target, "plans")) {
    plans.push_back({architectures(plan), json::At(plan, "minimum_driver").cast<int64_t>(),
                     json::At(plan, "runs_on_later").cast<bool>()});
  }
  // As in format 1.
  if (plans.empty() && !architectures(target).empty()) plans.push_back({architectures(target)});
  return plans;
}

inline std::vector<Weight> ReadWeights(const Archive& archive, const json::Value& weights) {
  std::vector<Weight> table;
  const size_t available = archive.Find("weights.bin").content.size();
  for (const json::Value& entry : weights.cast<json::Array>()) {
    const json::Value moves = json::At(entry, "moves", nullptr);
    Weight weight{json::Text(json::At(entry, "dtype")),
                  json::ListOf<int64_t>(json::At(entry, "shape")),
                  static_cast<size_t>(json::At(entry, "offset").cast<int64_t>()),
                  moves == nullptr ? std::vector<int64_t>() : json::ListOf<int64_t>(moves),
                  "",
                  0};
    if (const json::Value derived = json::At(entry, "derived", nullptr); derived != nullptr) {
      const auto origin = derived.cast<json::Array>();
      weight.derived_by = json::Text(origin[0]);
      weight.source = origin[1].cast<int64_t>();
      if (weight.source >= table.size()) archive.RefuseAsDamaged("a weight has no source");
      table.push_back(weight);
      continue;
    }
    // One that is rearranged is checked as it is read.
    const size_t bytes = weight.moves.empty() ? ByteSize(weight.dtype, weight.shape) : 1;
    if (bytes > 0 && (weight.offset > available || bytes > available - weight.offset)) {
      archive.RefuseAsDamaged("a weight lies outside weights.bin");
    }
    table.push_back(weight);
  }
  return table;
}

// A weight that is stored in another layout.
inline std::vector<char> Rearranged(const Archive& archive, const Weight& weight) {
  const std::string_view all = archive.Find("weights.bin").content;
  const auto check = [&](bool holds) {
    if (!holds) archive.RefuseAsDamaged("a weight lies outside weights.bin");
  };
  check(weight.moves.size() == 3);
  const size_t rows = weight.moves[0], columns = weight.moves[1], start = weight.moves[2];
  check(std::max({rows, columns, start}) <= all.size());
  check(2 * (rows + columns) * sizeof(int32_t) <= all.size() - start);
  std::vector<int32_t> tables(2 * (rows + columns));
  std::memcpy(tables.data(), all.data() + start, tables.size() * sizeof(int32_t));
  const int32_t *theirs = tables.data(), *ours = theirs + rows + columns;
  std::vector<char> bytes(ByteSize(weight.dtype, weight.shape));
  const size_t width = ByteSize(weight.dtype, {});
  const size_t available = (all.size() - weight.offset) / width, size = bytes.size() / width;
  for (size_t row = 0; row < rows; row++) {
    for (size_t column = rows; column < rows + columns; column++) {
      const size_t from = int64_t{theirs[row]} + theirs[column],
                   to = int64_t{ours[row]} + ours[column];
      check(from < available && to < size);
      std::memcpy(&bytes[to * width], &all[weight.offset + from * width], width);
    }
  }
  return bytes;
}

inline Probe ReadProbe(const Archive& archive, const json::Value& description,
                       const std::vector<TensorSpec>& outputs, const std::string& member) {
  Probe probe{{}, {}, archive.Find(member).content};
  const auto number = [](const json::Value& entry, const char* key) {
    return static_cast<size_t>(json::At(entry, key).cast<int64_t>());
  };
  for (const json::Value& entry : json::At(description, "inputs").cast<json::Array>()) {
    probe.inputs.push_back({json::Text(json::At(entry, "dtype")),
                            json::ListOf<int64_t>(json::At(entry, "shape")),
                            number(entry, "offset"), number(entry, "count")});
  }
  for (const json::Value& entry : json::At(description, "outputs").cast<json::Array>()) {
    const size_t position = number(entry, "position");
    if (position >= outputs.size()) archive.RefuseAsDamaged("its probe has an unknown output");
    probe.outputs.push_back({position, outputs[position].name,
                             json::ListOf<int64_t>(json::At(entry, "shape")), number(entry, "step"),
                             number(entry, "count"), number(entry, "misses"),
                             number(entry, "offset"), json::At(entry, "bound").cast<double>(),
                             json::At(entry, "limit").cast<double>()});
  }
  if (!probe.IsWhole()) archive.RefuseAsDamaged("its probe lies outside probe.bin");
  return probe;
}

// Its code is in `code_folder` of the archive, and its probe in `folder`.
inline Manifest ReadRunnable(const Archive& archive, const json::Value& description,
                             const json::Value& checksums, const std::string& code_folder,
                             const std::string& folder) {
  Manifest manifest;
  const json::Value target = json::At(description, "target");
  manifest.inputs = ReadSpecs(json::At(description, "inputs"));
  manifest.outputs = ReadSpecs(json::At(description, "outputs"));
  manifest.uses_random = json::At(description, "draws", false).cast<bool>();
  manifest.kind = json::Text(json::At(target, "kind"));
  manifest.machine = json::Text(json::At(target, "machine"));
  manifest.cpu_features = json::ListOf<std::string>(json::At(target, "cpu_features"));
  manifest.plans = ReadPlans(target);
  manifest.weights_checksum = json::Text(json::At(checksums, "weights.bin"));
  const auto add_code = [&](const std::string& library, const json::Value& owner) {
    const std::string member = code_folder + library;
    manifest.codes.push_back({member, json::Text(json::At(checksums, member.c_str())),
                              ReadWeights(archive, json::At(owner, "weights"))});
  };
  add_code("library.so", description);
  for (const json::Value& plan : json::ItemsOf(description, "other_plans")) {
    add_code(json::Text(json::At(plan, "library")), plan);
  }
  if (const json::Value probe = json::At(description, "probe", nullptr); probe != nullptr) {
    manifest.probe = ReadProbe(archive, probe, manifest.outputs, folder + "probe.bin");
  }
  const auto is_empty = [](const Plan& plan) { return plan.architectures.empty(); };
  const bool has_plans = manifest.plans.size() == manifest.codes.size() &&
                         std::none_of(manifest.plans.begin(), manifest.plans.end(), is_empty);
  if (manifest.kind != "cpu" && (manifest.kind != "cuda" || !has_plans)) {
    archive.RefuseAsDamaged("its target is unknown");
  }
  return manifest;
}

inline std::vector<StateInfo> ReadStates(const Archive& archive, const json::Array& list) {
  std::vector<StateInfo> states;
  for (const TensorSpec& spec : ReadSpecs(list)) {
    const json::Value initial = json::At(list[states.size()], "initial", nullptr);
    StateInfo& state = states.emplace_back(StateInfo{spec, std::nullopt});
    if (initial == nullptr) continue;
    state.initial = ReadWeights(archive, json::Array{initial})[0];
    const std::vector<int64_t>& shape = state.initial->shape;
    const auto fits = [](int64_t have, const Axis& want) { return have == 1 || have == want.size; };
    if (state.initial->dtype != spec.dtype || !state.initial->moves.empty() ||
        shape.size() > spec.shape.size() ||
        !std::equal(shape.rbegin(), shape.rend(), spec.shape.rbegin(), fits)) {
      archive.RefuseAsDamaged("the first value of a state does not fit it");
    }
  }
  return states;
}

inline Manifest ReadEntry(const Archive& archive, const json::Value& entry,
                          const json::Value& checksums, size_t position) {
  const std::string folder = "entries/" + std::to_string(position) + '/';
  const json::Value description = json::At(entry, "manifest");
  Manifest manifest = ReadRunnable(archive, description, checksums, position ? folder : "", folder);
  manifest.name = json::Text(json::At(entry, "name"));
  manifest.state_names = json::ListOf<std::string>(json::At(entry, "states"));
  for (const json::Value& update : json::ItemsOf(description, "updates")) {
    manifest.updated.push_back(json::ListOf<int64_t>(update).at(1));
  }
  const size_t count = manifest.state_names.size();
  const auto is_no_state = [&](size_t input) { return input >= count; };
  if (count > manifest.inputs.size() || manifest.updated.size() > manifest.outputs.size() ||
      std::any_of(manifest.updated.begin(), manifest.updated.end(), is_no_state)) {
    archive.RefuseAsDamaged("an entry point does not fit its states");
  }
  return manifest;
}

inline std::optional<Generation> ReadGeneration(const json::Value& root) {
  const json::Value processing = json::At(root, "processing", json::Object());
  const json::Value generation = json::At(processing, "generation", nullptr);
  if (generation == nullptr) return std::nullopt;
  return Generation{json::At(generation, "vocabulary_size").cast<int64_t>(),
                    json::At(generation, "context_length").cast<int64_t>(),
                    json::ListOf<int64_t>(json::At(generation, "start_tokens")),
                    json::ListOf<int64_t>(json::At(generation, "end_tokens"))};
}

// Checks every member of the archive, and loads no code.
inline Manifest ReadManifest(const Archive& archive) try {
  const auto& [text, crc] = archive.Find("manifest.json");
  if (Crc32(text) != crc) archive.RefuseAsDamaged("manifest.json does not match its checksum");
  const json::Value root = tvm::ffi::json::Parse(std::string(text));
  CheckVersions(root);
  const json::Value checksums = json::At(root, "sha256");
  CheckMembers(archive, checksums);

  Manifest manifest = ReadRunnable(archive, root, checksums, "", "");
  manifest.generation = ReadGeneration(root);
  manifest.states = ReadStates(archive, json::ItemsOf(root, "states"));
  for (const json::Value& entry : json::ItemsOf(root, "entries")) {
    manifest.entries.push_back(ReadEntry(archive, entry, checksums, manifest.entries.size()));
  }
  return manifest;
} catch (const tvm::ffi::Error& error) {
  archive.RefuseAsDamaged("manifest.json is not as expected (" + error.message() + ")");
}

}  // namespace tvmp
