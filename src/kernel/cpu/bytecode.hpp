// A loop as instructions for the CPU, each of which acts on a whole tile of elements.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernel/loop.hpp"

namespace tolva::detail::kernel {

/// Operands are registers. A register is a pointer, to scratch memory or straight into a tensor.
struct Instruction {
  Opcode op;
  std::uint8_t
      uniform;  ///< Bit i says that operand i is one block, which stands for every block of the tile.
  Id out;
  std::array<Id, 3> in;
};

struct Bytecode {
  explicit Bytecode(const ScheduledLoop& schedule);

  struct Register {
    bool uniform = false;
    bool narrow = false;  ///< Its tile starts with one value for each row.
    int slot = -1;        ///< Which block of scratch memory it has if it is uniform, else which tile.
    bool read_in_replay = false;
    bool read_in_step = false;
  };
  struct Constant {
    Id out;
    double value;
  };
  struct Handover {
    Id present;
    Id next;
  };

  std::vector<Register> registers;
  int blocks = 0;
  int tiles = 0;
  std::vector<Port> ports;  ///< The loop's, with registers for nodes.
  std::vector<Constant> constants;
  Id clock = no_node;  ///< A uniform register, which the interpreter fills at each step.
  std::vector<Handover> carries;
  std::vector<Handover> replayed;
  /// The replayed states, and what `replay` leaves for `step`. Each has a tile for every step from one
  /// checkpoint to the next, from its slot on.
  std::vector<Id> histories;

  std::vector<Instruction> once;
  std::vector<Instruction> per_tile;
  std::vector<Instruction> restart;  ///< Sets the replayed states to their initial values.
  std::vector<Instruction> replay;
  std::vector<Instruction> step;
  std::vector<Instruction> add_up;  ///< Brings Loop::totals up to date.
};

std::string disassemble(const Bytecode& bytecode);

}  // namespace tolva::detail::kernel
