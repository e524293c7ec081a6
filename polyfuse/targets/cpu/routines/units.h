// The class for each matrix unit.
#pragma once
#include "amx.h"
#include "dwords.h"
#include "vector_units.h"

namespace pf {

template <Unit> struct Of;
template <> struct Of<Unit::fma> { using type = Vectors<accumulate>; };
template <> struct Of<Unit::dot_bf16> { using type = Vectors<accumulate_bf16>; };
template <> struct Of<Unit::dot_int8> { using type = Vnni; };
template <> struct Of<Unit::amx_bf16> { using type = Amx<false>; };
template <> struct Of<Unit::amx_int8> { using type = Amx<true>; };

}  // namespace pf
