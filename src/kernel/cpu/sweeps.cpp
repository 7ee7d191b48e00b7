#include "kernel/cpu/sweeps.hpp"

#include <algorithm>
#include <cstring>

namespace tolva::detail::kernel {

Sweeps::Sweeps(const Bytecode& code, const Routines& simd, std::int64_t rows, std::int64_t pieces)
    : code_(code),
      simd_(simd),
      rows_(rows),
      pieces_(pieces),
      levels_(code.registers.size()),
      slots_(levels_) {
  for (const auto* list : {&code.per_tile, &code.step}) {
    for (const Instruction& instruction : *list) {
      int& level = levels_[instruction.out];
      for (const Id in : instruction.in) level = std::max(level, levels_[in]);
      if (!is_reduction(instruction.op)) continue;
      last_level_ = std::max(last_level_, ++level + 1);
      slots_[instruction.out] = static_cast<int>(reductions_.size());
      reductions_.push_back(instruction);
    }
  }
  parts_ = cpu::allocate(reductions_.size() * rows * pieces * simd.item_bytes);
}

Bytecode Sweeps::present_code() const {
  Bytecode code = code_;
  std::vector<bool> needed(code.registers.size());
  for (const Instruction& reduction : reductions_) needed[reduction.out] = levels_[reduction.out] == level_;
  if (level_ < last_level_) code.carries.clear();
  for (const auto [present, next] : code.carries) needed[present] = needed[next] = true;
  for (Port& port : code.ports) {
    if (!is_written(port.role)) continue;
    if (level_ == last_level_) {
      needed[port.node] = true;
    } else {
      port.node = no_node;
    }
  }
  for (auto* list : {&code.step, &code.per_tile}) {
    for (auto instruction = list->rbegin(); instruction != list->rend(); ++instruction) {
      const bool is_known = is_reduction(instruction->op) && levels_[instruction->out] < level_;
      if (!needed[instruction->out] || is_known) continue;
      for (const Id in : instruction->in) needed[in] = true;
    }
    std::erase_if(*list, [&](const Instruction& instruction) { return !needed[instruction.out]; });
  }
  for (Port& port : code.ports) {
    if (port.role == Role::stream && port.node != no_node && !needed[port.node]) port.node = no_node;
  }
  return code;
}

void Sweeps::reduce(const Instruction& reduction, std::byte* const* registers, std::int64_t row,
                    std::int64_t piece, std::int64_t length) const {
  if (levels_[reduction.out] < level_) {
    std::memcpy(registers[reduction.out], part(reduction.out, row), simd_.item_bytes);
  } else {
    simd_.across(reduction.op, registers[reduction.in[0]], part(reduction.out, row * pieces_ + piece), 1,
                 length);
  }
}

void Sweeps::finish_sweep() {
  for (const Instruction& reduction : reductions_) {
    if (levels_[reduction.out] == level_)
      simd_.across(reduction.op, part(reduction.out, 0), part(reduction.out, 0), rows_, pieces_);
  }
  ++level_;
}

}  // namespace tolva::detail::kernel
