// Uses the states of `tiny_decoder` and `swapping_model` in stateful.py. Prints each call's
// results.

#include <cstdio>
#include <cstring>

#include "tvmp.h"

using Ids = std::vector<int64_t>;

void Print(const tvmp::Tensor& tensor) {
  for (size_t i = 0; i < tensor.bytes.size() / 4; i++) std::printf("%g ", tensor.data<float>()[i]);
  std::printf("\n");
}

tvmp::Tensor Decode(tvmp::State& state, const Ids& ids, const Ids& positions) {
  const int64_t rows = positions.size(), count = ids.size() / rows;
  return state.Run({{"int64", {rows, count}, ids.data()}, {"int64", {rows}, positions.data()}},
                   count == 1 ? "step" : "")[0];
}

template <typename Call>
void Refuses(const char* words, Call call) {
  try {
    call();
    std::printf("ran\n");
  } catch (const tvmp::InputError& error) {
    if (!std::strstr(error.what(), words)) std::printf("%s\n", error.what());
  }
}

int main(int, char** paths) {
  tvmp::State state = tvmp::Model(paths[1]).NewState({{"capacity", 3}});
  const Ids source{1, 2, 3, 4, 5, 6};
  Refuses("has no size yet", [&] { Decode(state, {7, 3}, {0, 0}); });
  state.Run({{"int64", {2, 3}, source.data()}}, "encode");
  Print(Decode(state, {7, 8, 3, 3}, {0, 0}));
  tvmp::State other = state.Copy();
  state.Resize({{"capacity", 6}});
  state.Select({1, 0, 1});
  Print(Decode(state, {2, 0, 9, 1, 4, 4}, {2, 2, 2}));
  Refuses("but 2 in the state", [&] { Decode(other, {1}, {2}); });
  const tvmp::Tensor cache = other.Read("cache"), memory = other.Read("memory");
  Refuses("out of range", [&] { Decode(other, {1, 1}, {0, 3}); });
  Refuses("is not valid", [&] { Decode(other, {1, 1}, {2, 2}); });
  other.Reset();
  other.Write("cache", cache);
  other.Write("memory", memory);
  Print(Decode(other, {5, 6}, {2, 2}));

  const tvmp::Model swapping(paths[2]);
  const std::vector<float> x(6, 10);
  for (int call = 0; call < 3; call++) {
    Print(swapping.Run({{"float32", {2, 3}, x.data()}})[0]);
    if (call == 1) swapping.Reset();
  }
}
