// One run of the model, as its generated host code sees it. call.cpp has the methods.
#pragma once
#include "launch.h"
#include "memory.h"

#define PF_TRY(step) \
  if (!(step)) return false

namespace pf {

class Workers;

// A list of extents that lasts to the end of its statement, and may be empty.
template <int COUNT> struct Extents { int64_t values[COUNT + 1]; };

// What a kernel's check is about, and where in the model it comes from.
struct Site {
  const char *subject, *origin;
  bool is_index;
};

// The results of `freezing`, which are made by the first run that needs them.
struct Kept {
  Mutex mutex;
  char** slots = nullptr;
};

// A method that gives false or null has failed, and has said why. The call's end frees all that it still has.
class Call {
 public:
  const DLTensor* const inputs;
  char** const data;  // each input's, dense and in its order
  char *const weights, *const state;

  Call(const DLTensor* inputs, char** data, char* weights, char* state, DLManagedTensorVersioned** outputs, Kept&, Memory&, Workers&, Outcome&);
  ~Call();
  bool run(Program);

  char* allocate(f64 bytes);
  char* allocate_zeros(f64 bytes);
  char* copy(const char* from, int itemsize, int rank, const int64_t* shape, const int64_t* from_strides, const int64_t* strides);
  void release(char*);

  template <class... Values> bool launch(const Entry& entry, Values... values) {
    const Word words[] = {word(values)..., {}};
    return launch_with(entry, words);
  }

  // A fault record is a flag, and then for each site a bad value and its limit plus one.
  bool check(const char* record, const Site*);
  bool require(bool holds, const char* message, polyfuse_status = POLYFUSE_BAD_VALUE);
  bool assume(bool fits_indices);
  bool draw_seed(char*);

  // If this gives true, the caller is to keep the results and then end it.
  bool begin_once(int slot);
  void keep(int slot, char* memory);
  void end_once(int slot);
  char* kept(int slot) const { return frozen.slots[slot]; }

  // Makes an output of row-major memory that this call has.
  template <int COUNT> bool give(int port, char* memory, const int64_t (&shape)[COUNT]) { return give(port, memory, shape, COUNT - 1); }

 private:
  static Word word(char* address) { return {.address = address}; }
  static Word word(i64 integer) { return {.integer = integer}; }
  static Word word(f64 real) { return {.real = real}; }

  bool launch_with(const Entry&, const Word*);
  bool give(int port, char* memory, const int64_t* shape, int rank);
  bool take_input(int port);
  void write_back(int port);
  static void forget(char*);

  DLManagedTensorVersioned** const outputs;
  Kept& frozen;
  Memory& memory;
  Workers& workers;
  Outcome& outcome;
  Block held{&held, &held};  // the head of a ring
  bool is_in_once = false;
};

}  // namespace pf
