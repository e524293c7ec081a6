// Python's arithmetic, for host code. Integers wrap, and nothing traps.
#pragma once
#include <math.h>
#include <stdlib.h>

#include "model.h"

namespace pf {

template <class T> constexpr bool IS_REAL = T(0.5) != 0;

template <class A, class B> auto least(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto greatest(A a, B b) { return b > a ? b : a; }
template <class T> T magnitude(T x) { return x < 0 ? -x : x; }

// False for a NaN, which in a condition comes of a division by zero.
template <class A, class B> bool differs(A a, B b) { return a < b || a > b; }

inline i64 whole(f64 x) { return fabs(x) < 0x1p63 ? i64(x) : -__LONG_LONG_MAX__ - 1; }
inline i64 whole(i64 x) { return x; }
inline i64 whole(bool x) { return x; }

template <class A, class B> auto floor_modulo(A a, B b) {
  decltype(a + b) rest;
  if constexpr (IS_REAL<decltype(rest)>) rest = fmod(a, b);
  else rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class A, class B> auto floor_quotient(A a, B b) {
  if constexpr (IS_REAL<decltype(a + b)>) return round((a - floor_modulo(a, b)) / b);
  else return b == 0 || b == -1 ? a * b : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Real even for integers, since Python's is for a negative exponent.
inline f64 power(f64 base, f64 exponent) { return pow(base, exponent); }

}  // namespace pf
