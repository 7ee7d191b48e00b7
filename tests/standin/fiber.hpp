// Switching between stacks. swapcontext() would make a system call each time.
#pragma once

#include <cstddef>

/// Saves the caller's state under `*from` and resumes the state `to`.
extern "C" void standin_switch(void** from, void* to);

namespace standin {

/// A state that calls `start`, which must not return, on the stack that ends at `top`.
void* make_fiber(char* top, void (*start)());

}  // namespace standin
