// What the generated code says of the model. tables.py fills these in, in this order.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop

namespace pf {

using i64 = long long;
using u64 = unsigned long long;
using f64 = double;

template <class T> struct Table {
  const T* items;
  int count;
  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

// How many of a variant's conditions the shapes break, and the first of them.
struct Misfit {
  int count = 0;
  const char* first = nullptr;
  void need(bool holds, const char* text) {
    if (!holds && !count++) first = text;
  }
};

class Call;
using Test = void (*)(const DLTensor* inputs, Misfit&);
using Program = bool (*)(Call&);

struct Build {
  const char* isa;
  const Program* programs;  // one for each variant
};

struct StatePart {
  i64 offset, bytes;
  i64 first;  // where its first values are in the weights; -1 for zeros
};

struct Model {
  polyfuse_signature signature;
  const int* const* orders;       // each input's dimensions, from the slowest in memory
  const char* stride_dependence;  // If not null, why inputs may not be copied into that order.
  struct { i64 bytes; u64 checksum; } weights;
  Table<StatePart> state;
  Table<Test> variants;
  Table<Build> builds;  // from the slowest
  int kept_slots;
};
extern const Model MODEL;

// A function's status, and its message. The methods give false, for a failure to return.
struct Outcome {
  polyfuse_error* const error;
  polyfuse_status status = POLYFUSE_OK;

  explicit Outcome(polyfuse_error* error) : error(error) {
    if (error) error->message[0] = 0;
  }

  // The second call of this adds to the message.
  __attribute__((format(printf, 3, 4))) bool fail(polyfuse_status why, const char* format, ...) {
    status = why;
    if (!error) return false;
    const size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
    return false;
  }

  bool lack(const char* purpose) { return fail(POLYFUSE_NO_MEMORY, "there is too little memory for %s", purpose); }
};

}  // namespace pf
