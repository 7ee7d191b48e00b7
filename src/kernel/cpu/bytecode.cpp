#include "kernel/cpu/bytecode.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/message.hpp"
#include "kernel/cpu/idioms.hpp"

namespace tolva::detail::kernel {
namespace {

/// Register i holds node i. The results of a step get further registers of their own, so that the interpreter
/// can point each wherever its value has to go.
class Assembler {
 public:
  Assembler(const ScheduledLoop& schedule, Bytecode& code)
      : schedule_(schedule), loop_(schedule.loop), code_(code) {}

  void assemble() {
    code_.registers.resize(loop_.graph.size());
    code_.clock = loop_.clock;
    const std::vector<Id> step = split_step();
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      code_.registers[id].uniform = schedule_.rates[id] == Rate::uniform || id == loop_.clock;
      const bool lasts = schedule_.rates[id] != Rate::per_step || loop_.graph[id].op == Opcode::argument;
      if (lasts && code_.registers[id].slot < 0) give_slot(id);
    }
    if (loop_.has_rows()) find_narrow();
    assemble_setup();

    std::vector<Output> outputs;
    for (const Id id : code_.histories) {
      if (loop_.graph[id].op != Opcode::argument) outputs.push_back({id, id});
    }
    for (const Carry& carry : loop_.replayed) {
      code_.restart.push_back(instruction({Opcode::copy, {carry.initial}}, carry.node));
      code_.replayed.push_back({carry.node, add_output(outputs, carry.next)});
    }
    code_.replay = assemble_step(schedule_.replay, std::exchange(outputs, {}));

    for (const Carry& carry : loop_.carries) {
      code_.per_tile.push_back(instruction({Opcode::copy, {carry.initial}}, carry.node));
      code_.carries.push_back({carry.node, add_output(outputs, carry.next)});
    }
    for (const Port& port : loop_.ports) {
      code_.ports.push_back(
          {port.role, port.role == Role::store ? add_output(outputs, port.node) : port.node});
    }
    code_.step = assemble_step(step, outputs);
    assemble_totals();
  }

 private:
  struct Output {
    Id node;
    Id out;
  };

  /// Gives the step without what the replay has computed already, and keeps a history of that instead.
  std::vector<Id> split_step() {
    std::vector<Id> step;
    std::ranges::set_difference(schedule_.step, schedule_.replay, std::back_inserter(step));
    const auto mark = [&](bool Bytecode::Register::* flag, const std::vector<Id>& operations,
                          const std::vector<Carry>& carries) {
      for (const Carry& carry : carries) code_.registers[carry.next].*flag = true;
      for (const Id id : operations) {
        for (const Id operand : loop_.graph[id].operands()) code_.registers[operand].*flag = true;
      }
    };
    mark(&Bytecode::Register::read_in_replay, schedule_.replay, loop_.replayed);
    mark(&Bytecode::Register::read_in_step, step, loop_.carries);
    for (const Port& port : loop_.ports) {
      if (port.role == Role::store) code_.registers[port.node].read_in_step = true;
    }
    for (const Carry& carry : loop_.replayed) code_.histories.push_back(carry.node);
    for (const Id id : schedule_.replay) {
      if (code_.registers[id].read_in_step) code_.histories.push_back(id);
    }
    for (const Id id : code_.histories) give_slot(id, checkpoint_interval + 1);
    return step;
  }

  void find_narrow() {
    for (std::size_t index = 0; index < loop_.ports.size(); ++index) {
      const auto [role, id] = loop_.ports[index];
      if (id != no_node && (role == Role::fixed || role == Role::stream))
        code_.registers[id].narrow = loop_.is_narrow(index);
    }
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      const Node& node = loop_.graph[id];
      if (arity(node.op) == 0) continue;
      code_.registers[id].narrow =
          is_row_operation(node.op)
              ? gives_one_per_row(node.op)
              : std::ranges::any_of(node.operands(), [&](Id in) { return is_narrow(in); });
    }
  }

  bool is_narrow(Id id) const { return code_.registers[id].narrow; }

  void give_slot(Id id, int count = 1) {
    Bytecode::Register& target = code_.registers[id];
    int& used = target.uniform ? code_.blocks : code_.tiles;
    target.slot = std::exchange(used, used + count);
  }

  Id add_register() {
    code_.registers.emplace_back();
    return static_cast<Id>(code_.registers.size()) - 1;
  }

  Id add_output(std::vector<Output>& outputs, Id node) {
    outputs.push_back({node, add_register()});
    give_slot(outputs.back().out);
    code_.registers.back().narrow = is_narrow(node);
    return outputs.back().out;
  }

  /// Unused operands repeat the first, so that the interpreter may look up all three.
  Instruction instruction(const Node& node, Id out) const {
    Instruction result{node.op, 0, out, {}};
    for (int index = 0; index < 3; ++index) {
      result.in[index] = node.in[index < arity(node.op) ? index : 0];
      if (code_.registers[result.in[index]].uniform) result.uniform |= 1U << index;
    }
    return result;
  }

  void assemble_setup() {
    for (const Id id : schedule_.setup) {
      if (loop_.graph.is_constant(id)) {
        code_.constants.push_back({id, loop_.graph[id].value});
      } else {
        (code_.registers[id].uniform ? code_.once : code_.per_tile)
            .push_back(instruction(loop_.graph[id], id));
      }
    }
  }

  void assemble_totals() {
    if (loop_.totals.empty()) return;
    const Id error = add_temporary();
    for (const auto [total, initial, part] : loop_.totals) {
      code_.per_tile.push_back(instruction({Opcode::copy, {initial}}, total));
      code_.add_up.push_back(instruction({Opcode::add_error, {total, part}}, error));
      code_.add_up.push_back(instruction({Opcode::add, {total, part}}, total));
      code_.add_up.push_back(instruction({Opcode::copy, {error}}, part));
    }
  }

  /// Temporaries hand their tile on after their last use, which keeps a step within the first-level cache.
  std::vector<Instruction> assemble_step(const std::vector<Id>& operations,
                                         const std::vector<Output>& outputs) {
    std::vector<Id> home(loop_.graph.size());
    std::vector<Id> last_use(loop_.graph.size(), no_node);
    std::vector<bool> is_temporary(loop_.graph.size());
    for (Id id = 0; id < loop_.graph.size(); ++id) home[id] = id;
    for (const Id id : operations) {
      is_temporary[id] = true;
      for (const Id operand : loop_.graph[id].operands()) last_use[operand] = id;
    }
    for (const Output& output : outputs) {
      if (is_temporary[output.node]) home[output.node] = output.out;
      is_temporary[output.node] = false;
    }

    std::vector<Instruction> instructions;
    for (const Id id : operations) {
      Node node = loop_.graph[id];
      for (int index = 0; index < arity(node.op); ++index) {
        const Id operand = std::exchange(node.in[index], home[node.in[index]]);
        if (!is_temporary[operand] || last_use[operand] != id) continue;
        is_temporary[operand] = false;
        free_tiles_.push_back(code_.registers[home[operand]].slot);
      }
      if (is_temporary[id]) home[id] = add_temporary();
      code_.registers[home[id]].narrow = is_narrow(id);
      instructions.push_back(instruction(node, home[id]));
    }
    for (const Output& output : outputs) {
      if (home[output.node] != output.out)
        instructions.push_back(instruction({Opcode::copy, {home[output.node]}}, output.out));
    }
    return instructions;
  }

  Id add_temporary() {
    const Id id = add_register();
    if (free_tiles_.empty()) free_tiles_.push_back(code_.tiles++);
    code_.registers[id].slot = free_tiles_.back();
    free_tiles_.pop_back();
    return id;
  }

  const ScheduledLoop& schedule_;
  const Loop& loop_;
  Bytecode& code_;
  std::vector<int> free_tiles_;
};

}  // namespace

Bytecode::Bytecode(const ScheduledLoop& schedule) { Assembler(with_idioms(schedule), *this).assemble(); }

std::string disassemble(const Bytecode& bytecode) {
  constexpr std::array<std::string_view, 7> roles = {"scalar", "fixed",      "stream", "restore",
                                                     "store",  "checkpoint", "last"};
  std::string text;
  for (const Port& port : bytecode.ports) {
    text += concat(roles[static_cast<int>(port.role)],
                   port.node == no_node ? " unused" : concat(" r", port.node), "\n");
  }
  if (bytecode.clock != no_node) text += concat("clock r", bytecode.clock, "\n");
  for (const auto& [out, value] : bytecode.constants) text += concat("r", out, " = ", value, "\n");
  const auto print = [&](std::string_view title, const std::vector<Instruction>& instructions) {
    if (!instructions.empty()) text += concat(title, ":\n");
    for (const Instruction& instruction : instructions) {
      text += concat("  r", instruction.out, " = ", name(instruction.op));
      for (int index = 0; index < arity(instruction.op); ++index) text += concat(" r", instruction.in[index]);
      text += '\n';
    }
  };
  print("once", bytecode.once);
  print("per tile", bytecode.per_tile);
  print("restart", bytecode.restart);
  print("replay", bytecode.replay);
  print("step", bytecode.step);
  print("add up", bytecode.add_up);
  for (const auto* list : {&bytecode.replayed, &bytecode.carries}) {
    for (const auto& [present, next] : *list) text += concat("carry r", next, " to r", present, "\n");
  }
  return text;
}

}  // namespace tolva::detail::kernel
