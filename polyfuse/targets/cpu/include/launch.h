// What generated kernels and the runtime agree on.
#pragma once

#define PF_VISIBLE __attribute__((visibility("default")))

namespace pf {

// A buffer's address, a size or a host number.
union Word {
  void* address;
  long long integer;
  double real;
};

// The threads that run one launch together.
struct Meeting {
  void (*wait)(Meeting*, int size);
  const void** shown;  // by each thread to the others
  // That thread's own, aligned to a cache line, until it asks again. Null if there is none to be had.
  void* (*scratch)(Meeting*, int rank, long long bytes);
  bool lacked_memory;  // Some thread left its work undone for that reason.
};

using Body = void (*)(const Word* arguments, int rank, int size, Meeting*);

// The one symbol that a kernel exports.
struct Entry {
  Body body;
  long long (*threads)(const Word* arguments);  // how many the work is enough for
  // The scratch that each thread is sure to get. Null for a kernel that asks for none.
  long long (*scratch)(const Word* arguments);
};

}  // namespace pf
