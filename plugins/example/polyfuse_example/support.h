// The operations whose meaning in the IR is not C's.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

// A divisor of 0 belongs to a loop that never runs, and must not trap.
static inline int64_t index_div(int64_t a, int64_t b) { return b ? a / b - (a % b < 0) : 0; }
static inline int64_t index_mod(int64_t a, int64_t b) { return a - index_div(a, b) * b; }

#define MIN(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define MAX(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define IS_MINUS_ONE(b) ((b) < 0 && (b) == -1)
#define DIV(a, b) ((b) == 0 ? 0 : IS_MINUS_ONE(b) ? -(a) : (a) / (b))
#define REM(a, b) ((b) == 0 || IS_MINUS_ONE(b) ? 0 : (a) % (b))
#define SHIFTS_OUT(a, b) ((uint64_t)(b) >= 8 * sizeof(a))
#define SHL(a, b) (SHIFTS_OUT(a, b) ? 0 : (uint64_t)(a) << (b))
#define SHR(a, b) (SHIFTS_OUT(a, b) ? -((a) < 0) : (a) >> (b))
#define BITCAST(from, to, a) ((union { from given; to wanted; }){a}).wanted
