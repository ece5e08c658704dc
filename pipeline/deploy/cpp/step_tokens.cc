// Continue a list of token ids with a language model, taking the likeliest token at each step.

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>

#include "tvmp.h"

namespace {

constexpr char kUsage[] =
    "usage: step_tokens MODEL.tvmp NEW_TOKENS ID...\n"
    "The ids are the prompt, or for an encoder-decoder the text to encode.";

int64_t WholeNumber(const char* text) {
  int64_t number = -1;
  const char* const end = text + std::strlen(text);
  if (std::from_chars(text, end, number).ptr == end && number >= 0) return number;
  throw tvmp::InputError('"' + std::string(text) + "\" is not a whole number.\n" + kUsage);
}

void Generate(const tvmp::Model& model, std::vector<int64_t> tokens, int64_t most) {
  tvmp::Sequence sequence(model);
  const tvmp::Generation& generation = *model.generation();
  for (const tvmp::EntrySpec& entry : model.entries()) {
    if (entry.name != "encode") continue;
    const int64_t count = tokens.size();
    std::vector<tvmp::TensorView> inputs{{"int64", {1, count}, tokens.data()}};
    if (entry.inputs.size() > 1) inputs.push_back({"int64", {1}, &count});
    sequence.Encode(inputs);
    tokens = generation.start_tokens;
  }
  for (int64_t step = 0; step < most; step++) {
    const std::vector<float> logits = sequence.Append(tokens);
    tokens = {std::max_element(logits.begin(), logits.end()) - logits.begin()};
    std::printf("%s%lld", step ? " " : "", static_cast<long long>(tokens[0]));
    const std::vector<int64_t>& ends = generation.end_tokens;
    if (std::count(ends.begin(), ends.end(), tokens[0])) break;
    if (sequence.length() == generation.context_length) break;
  }
  std::printf("\n");
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count < 4) throw tvmp::InputError(std::string("give a model and tokens.\n") + kUsage);
    const int64_t most = WholeNumber(words[2]);
    std::vector<int64_t> tokens(count - 3);
    std::transform(words + 3, words + count, tokens.begin(), WholeNumber);
    Generate(tvmp::Model(words[1]), tokens, most);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
