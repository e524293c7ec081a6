// The runtime. Every library of kernels carries a copy, so that loading one needs no compiler;
// a process uses the first copy that it loads.
#include "launcher.h"
#include "tensors.h"
