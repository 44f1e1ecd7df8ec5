// The kernels of one instruction set, by opcode.

#include "simd.h"

#define TABLE_ENTRY(type, name) KERNEL(name),

Kernel *const KERNEL(kernels)[] = {INSTRUCTIONS(TABLE_ENTRY)};
