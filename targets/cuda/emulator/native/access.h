// A kernel's memory accesses. EMULATOR_CHECKED has the driver examine each one.
#pragma once

#include "registers.h"

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParam, kConst };

template <Space space, Access access>
INLINE char* locate(Thread& thread, u64 address, u32 size, const void* new_value) {
  if constexpr (space == Space::kShared) {
    if (EMULATOR_CHECKED) emulator_check_shared(u32(address), size, access, new_value);
    return thread.shared + u32(address);
  } else if constexpr (space == Space::kGeneric) {
    emulator_generic_access(address, size, access, new_value);
  } else if constexpr (space == Space::kGlobal || space == Space::kConst) {
    if (EMULATOR_CHECKED) emulator_check_global(address, size, access);
  } else if constexpr (space == Space::kLocal) {
    if (EMULATOR_CHECKED && address % size) emulator_fault("misaligned local access");
  }
  return reinterpret_cast<char*>(address);
}

template <class T>
INLINE T load(const char* pointer, int index) {
  T value;
  __builtin_memcpy(&value, pointer + index * sizeof value, sizeof value);
  return value;
}

// The last operand of `cp.async` is a count of bytes, or a predicate that says to read none.
INLINE u32 source_bytes(u32 size, pred ignore) { return ignore ? 0 : size; }
INLINE u32 source_bytes(u32, u32 count) { return count; }
INLINE u32 source_bytes(u32, s32 count) { return count; }
INLINE u32 source_bytes(u32, f32 count) { return as<u32>(count); }

// Returns the old value. Blocks run on several cores, so this has to be a real atomic.
template <class T, class Function>
INLINE T update(char* pointer, Function next) {
  T* cell = reinterpret_cast<T*>(pointer);
  T old, replacement;
  __atomic_load(cell, &old, __ATOMIC_RELAXED);
  do {
    replacement = next(old);
  } while (!__atomic_compare_exchange(cell, &old, &replacement, false, __ATOMIC_SEQ_CST,
                                      __ATOMIC_RELAXED));
  return old;
}
