// Arrays in a thread's scratch, for what is too large for its stack.
#pragma once
#include "simd.h"

// Unlike `alignas`, it may ask for less than a type's own alignment.
#define PF_ALIGNED __attribute__((aligned(64)))

namespace pf {
struct At { void* address; };
}  // namespace pf

// Placement new, without the system's header.
PF_INLINE void* operator new(__SIZE_TYPE__, pf::At at) { return at.address; }

namespace pf {

template <class T> constexpr u64 ALIGNMENT = __alignof__(T) > 64 ? __alignof__(T) : 64;

// The most scratch that `take` uses up.
template <class T> PF_INLINE i64 room_for(i64 count) { return count * sizeof(T) + ALIGNMENT<T>; }

struct Arrays {
  void* next;

  template <class T> PF_INLINE T* take(i64 count) {
    T* const array = reinterpret_cast<T*>((reinterpret_cast<u64>(next) + ALIGNMENT<T> - 1) & -ALIGNMENT<T>);
    next = array + count;
    return static_cast<T*>(__builtin_assume_aligned(array, 64));
  }
};

template <class T> PF_INLINE void construct(T* array, int count) {
  for (int i = 0; i < count; ++i) new (At{array + i}) T;
}

}  // namespace pf
