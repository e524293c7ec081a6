// What this machine has: instruction sets and cores.
#pragma once
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "model.h"

namespace pf {

struct InstructionSet {
  const char* name;
  bool (*is_here)();
};

#ifdef __x86_64__
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(unsigned number, unsigned part) { __get_cpuid_count(number, part, &a, &b, &c, &d); }
};

template <class... Bits> bool has_bits(unsigned word, Bits... bits) { return ((word >> bits & 1) && ...); }

// The kinds of register that the system saves.
inline unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

inline bool has_avx2() {
  enum { FMA = 12, XSAVE_IS_ON = 27, AVX = 28, F16C = 29, BMI1 = 3, AVX2 = 5, BMI2 = 8 };
  return has_bits(Leaf(1, 0).c, FMA, XSAVE_IS_ON, AVX, F16C) && has_bits(Leaf(7, 0).b, BMI1, AVX2, BMI2) &&
         has_bits(saved_registers(), 1, 2);
}

inline bool has_avx512() {
  enum { F = 16, DQ = 17, BW = 30, VL = 31 };
  return has_avx2() && has_bits(Leaf(7, 0).b, F, DQ, BW, VL) && has_bits(saved_registers(), 5, 6, 7);
}

inline bool has_avx512_bf16() {
  enum { VNNI = 11, BF16 = 5 };
  return has_avx512() && has_bits(Leaf(7, 0).c, VNNI) && has_bits(Leaf(7, 1).a, BF16);
}

// Linux saves the tiles only for a process that has asked.
inline bool has_amx() {
  enum { BF16 = 22, TILE = 24, INT8 = 25, REQUEST_STATE = 0x1023, TILE_DATA = 18 };
  return has_avx512_bf16() && has_bits(Leaf(7, 0).d, BF16, TILE, INT8) && !syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA);
}

#ifndef PF_HAS_AMX
#define PF_HAS_AMX has_amx  // Tests replace it, along with the instructions.
#endif
constexpr InstructionSet INSTRUCTION_SETS[] = {
    {"avx2", has_avx2}, {"avx512", has_avx512}, {"avx512_bf16", has_avx512_bf16}, {"amx", PF_HAS_AMX}};
#else
constexpr InstructionSet INSTRUCTION_SETS[] = {{"portable", [] { return true; }}};
#endif

// The fastest build that runs here, up to the instruction set `most` if that is not null.
inline const Build* choose_build(const char* most, Outcome& outcome) {
  const auto named = [](const char* name) {
    for (const InstructionSet& set : INSTRUCTION_SETS)
      if (!strcmp(set.name, name)) return &set;
    return static_cast<const InstructionSet*>(nullptr);
  };
  if (most && !named(most)) {
    outcome.fail(POLYFUSE_BAD_ARGUMENT, "there is no instruction set \"%.64s\"; choose from", most);
    for (const InstructionSet& set : INSTRUCTION_SETS) outcome.fail(POLYFUSE_BAD_ARGUMENT, " %s", set.name);
    return nullptr;
  }
  for (const Build* build = MODEL.builds.end(); build-- != MODEL.builds.begin();)
    if ((!most || named(build->isa) <= named(most)) && named(build->isa)->is_here()) return build;
  outcome.fail(POLYFUSE_BAD_PROCESSOR, "the library needs at least %s, which this processor lacks or `isa` rules out",
               MODEL.builds.items[0].isa);
  return nullptr;
}

// The first of the processors that share a core with this one.
inline int first_sibling(int processor) {
  char path[96], text[16] = {};
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor);
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return processor;
  const bool is_known = read(file, text, sizeof text - 1) > 0;
  close(file);
  return is_known ? atoi(text) : processor;
}

// Two threads on one core would share its vector units.
inline int usable_cores() {
  cpu_set_t allowed, cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
  CPU_ZERO(&cores);
  for (int processor = 0; processor < CPU_SETSIZE; ++processor)
    if (CPU_ISSET(processor, &allowed)) CPU_SET(first_sibling(processor), &cores);
  return CPU_COUNT(&cores) ?: 1;
}

}  // namespace pf
