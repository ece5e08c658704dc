// One lane's part in a request to memory.
#pragma once

#include "registers.h"

template <class T>
INLINE T load(const char* pointer, int index) {
  T value;
  __builtin_memcpy(&value, pointer + index * sizeof value, sizeof value);
  return value;
}

template <class T>
INLINE void store(char* pointer, int index, T value) {
  __builtin_memcpy(pointer + index * sizeof value, &value, sizeof value);
}

// Returns the old value. Blocks run on several cores, so this has to be a real atomic.
template <class T, class Function>
INLINE T update(u64 address, Function next) {
  T* cell = reinterpret_cast<T*>(address);
  T old, replacement;
  __atomic_load(cell, &old, __ATOMIC_RELAXED);
  do {
    replacement = next(old);
  } while (!__atomic_compare_exchange(cell, &old, &replacement, false, __ATOMIC_SEQ_CST,
                                      __ATOMIC_RELAXED));
  return old;
}
