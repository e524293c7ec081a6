// How much idle memory the process can afford.
#pragma once
#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

namespace pf {

using Bytes = unsigned long;

// Filled in by native.py, in this order.
struct Budget {
  Bytes memory = 0;  // the machine's, or the container's
  Bytes most_idle = 0;

  // What is left of that memory, or of the address space, whose limit may change at any time.
  long room() const {
    char text[128] = {};
    if (const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC); file >= 0) {
      read(file, text, sizeof text - 1);
      close(file);
    }
    char* at = text;
    const auto next = [&] { return strtol(at, &at, 10) * sysconf(_SC_PAGESIZE); };
    const long mapped = next(), resident = next(), of_files = next();
    const long left = long(memory) - (resident - of_files);
    rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur >= Bytes(mapped) + memory) return left;
    const long unmapped = long(limit.rlim_cur) - mapped;
    return unmapped < left ? unmapped : left;
  }
};

}  // namespace pf
