// Shares out a pass over rows among tiles and threads.
#pragma once

#include "kernel/cpu/interpreter.hpp"

namespace tolva::detail::kernel {

/// A tile holds whole rows, however long they are, and one thread has all of a row.
void run_in_rows(const CpuPass& planned, Addresses addresses);

/// For Pass::in_pieces.
void run_in_pieces(const CpuPass& planned, Addresses addresses);

}  // namespace tolva::detail::kernel
