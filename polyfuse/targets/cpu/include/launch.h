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
  void* (*scratch)(long long bytes);  // the calling thread's own, until it asks again
};

using Body = void (*)(const Word* arguments, int rank, int size, Meeting*);

// The one symbol that a kernel exports.
struct Entry {
  Body body;
  long long (*threads)(const Word* arguments);  // how many the work is enough for
};

}  // namespace pf
