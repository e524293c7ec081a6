// The interface between generated kernels and the runtime.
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
struct TeamServices {
  void (*wait)(TeamServices*, int size);
  const void** shown;  // a pointer that each thread publishes to the others; null until it does
  // A thread's scratch, aligned to a cache line and valid until it asks again. Null if memory ran out.
  void* (*scratch)(TeamServices*, int rank, long long bytes);
  bool lacked_memory;  // Some thread left its work undone for that reason.
};

using Body = void (*)(const Word* arguments, int rank, int size, TeamServices*);

// The one symbol that a kernel exports.
struct Entry {
  Body body;
  long long (*threads)(const Word* arguments);  // how many the work is enough for
  // The scratch that each thread is sure to get. Null for a kernel that asks for none.
  long long (*scratch)(const Word* arguments);
};

}  // namespace pf
