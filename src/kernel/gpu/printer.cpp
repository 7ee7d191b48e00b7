#include "kernel/gpu/printer.hpp"

#include <algorithm>
#include <set>

#include "gpu/kernel.hpp"
#include "kernel/gpu/text.hpp"

namespace tolva::detail::kernel {
namespace {

using std::to_string;

constexpr std::string_view kernel_pattern = R"(#include "kernel/gpu/loop.cuh"

using namespace tolva::device;
using namespace tolva::device::kernel;

struct Shape {
$0};

struct Body {
  using Real = Shape::Real;
  using Values = Pack<Real, Shape::lanes>;
  using At = const Position<Shape>&;
  struct Row {
$1  };
  struct State {
$2  };
$3$4};

TOLVA_KERNEL(tolva_loop, Arguments<Shape>, 256, $5) { Loop<Shape, Body>(params).run(); }
)";

class KernelPrinter {
 public:
  KernelPrinter(const ScheduledLoop& schedule, const Variant& variant)
      : schedule_(schedule), loop_(schedule.loop), variant_(variant), values_(loop_.graph.size()) {
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      values_[id] = variable(id) + (is_member(id) ? lane_of(id) : "");
      if (loop_.graph.is_constant(id)) values_[id] = literal(loop_.graph[id].value);
      if (has_fixed_divisor(id)) divisors_.insert(loop_.graph[id].in[1]);
    }
    for_ports(loop_, Role::stream,
              [&](std::size_t, Id id) { values_[id] = fill("row.$0.get<Real>(i)", {variable(id)}); });
    if (loop_.clock != no_node) values_[loop_.clock] = "row.clock";
    for (const Carry& state : loop_.replayed) values_[state.node] = "state." + values_[state.node];
  }

  std::string print() {
    std::string row;
    std::string state;
    for_ports(loop_, Role::stream, [&](std::size_t port, Id id) {
      row += fill("    Stored<$0, Shape::lanes> $1;\n", {type_of(port), variable(id)});
    });
    if (loop_.clock != no_node) row += "    Real clock;\n";
    for (const Carry& carry : loop_.replayed) state += fill("    Values $0;\n", {variable(carry.node)});
    const std::string functions = start() + read() +
                                  (loop_.backward ? restore() + advance() + add_up() : checkpoint()) +
                                  step() + finish();
    return fill(kernel_pattern,
                {shape(), row, state, members(), functions, to_string(variant_.resident_blocks)});
  }

 private:
  bool is_uniform(Id id) const { return schedule_.rates[id] == Rate::uniform; }
  std::string lane_of(Id id) const { return is_uniform(id) ? "" : "[i]"; }
  bool is_member(Id id) const {
    return schedule_.rates[id] != Rate::per_step || loop_.graph[id].op == Opcode::argument;
  }
  std::string divisor(Id id) const { return "d" + to_string(id) + lane_of(id); }

  bool has_fixed_divisor(Id id) const {
    const Node& node = loop_.graph[id];
    return (node.op == Opcode::divide || node.op == Opcode::quotient) &&
           schedule_.rates[id] == Rate::per_step && schedule_.rates[node.in[1]] != Rate::per_step;
  }

  std::string_view type_of(std::size_t port) const {
    return gpu::device_type_name(variant_.tensors[port].dtype);
  }

  std::string access(std::string_view verb, std::size_t port, std::string_view further) const {
    const Variant::Tensor& tensor = variant_.tensors[port];
    return fill("at.$0<$1, Access::$2>($3, $4, $5)", {verb, type_of(port), name(tensor.access),
                                                      to_string(port), to_string(tensor.layout), further});
  }

  std::string compute(Id id) const {
    const Node& node = loop_.graph[id];
    const auto value_of = [&](Id operand) { return values_[operand]; };
    if (has_fixed_divisor(id))
      return fill("guard.$0($1, $2)", {name(node.op), values_[node.in[0]], divisor(node.in[1])});
    const bool is_guarded = node.op == Opcode::clamp_finite || node.op == Opcode::absorbing_multiply;
    return expression(node, value_of,
                      is_guarded && schedule_.rates[id] == Rate::per_step ? "guard." : "op::");
  }

  static std::string assign(std::string_view target, std::string_view value) {
    return fill("      $0 = $1;\n", {target, value});
  }

  std::string locals(const std::vector<Id>& operations) const {
    std::string text;
    for (const Id id : operations) text += assign("const Real " + variable(id), compute(id));
    return text;
  }

  static std::string each_lane(const std::string& body) {
    return body.empty() ? ""
                        : "#pragma unroll\n    for (int i = 0; i < Shape::lanes; ++i) {\n" + body + "    }\n";
  }

  static std::string guarded_function(std::string_view head, const std::string& body) {
    return "\n  template <class Guard>" + member_function(head, body);
  }

  std::string shape() const {
    const Variant& v = variant_;
    return fill(
               "  using Real = $0;\n  static constexpr int rank = $1, layouts = $2, ports = $3, lanes = $4;\n"
               "  static constexpr int chunk = $5, chunks_ahead = $6, checkpoint_interval = $7;\n",
               {v.in_double ? "double" : "float", to_string(v.rank), to_string(v.layouts.size()),
                to_string(v.tensors.size()), to_string(v.lanes), to_string(v.chunk),
                to_string(v.chunks_ahead), to_string(checkpoint_interval)}) +
           fill(
               "  static constexpr bool backward = $0, unrolled = $1, tries_first = $2;\n"
               "  static constexpr bool whole_chunks = $3, ragged = $4, huge = $5;\n",
               {flag(loop_.backward), flag(v.unrolled), flag(v.tries_first), flag(v.whole_chunks),
                flag(v.ragged), flag(v.huge)});
  }

  std::string members() const {
    std::string text;
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      if (!is_member(id) || values_[id] != variable(id) + lane_of(id)) continue;
      text += fill(is_uniform(id) ? "  Real $0;\n" : "  Values $0;\n", {variable(id)});
    }
    for (const Id id : divisors_) {
      text += fill("  Divisor<Real> d$0$1;\n", {to_string(id), is_uniform(id) ? "" : "[Shape::lanes]"});
    }
    return text;
  }

  std::string start() const {
    std::string once;
    std::string body;
    const auto add = [&](Id id, const std::string& statement) {
      (is_uniform(id) ? once : body) += fill(is_uniform(id) ? "    $0;\n" : "      $0;\n", {statement});
    };
    for_ports(loop_, Role::scalar, [&](std::size_t port, Id id) {
      add(id, fill("$0 = at.scalar($1)", {values_[id], to_string(port)}));
    });
    for_ports(loop_, Role::fixed, [&](std::size_t port, Id id) {
      once += fill("    const auto in$0 = $1;\n", {to_string(port), access("load", port, "0")});
      add(id, fill("$0 = in$1.get<Real>(i)", {values_[id], to_string(port)}));
    });
    for (const Id id : schedule_.setup) {
      if (!loop_.graph.is_constant(id)) add(id, values_[id] + " = " + compute(id));
    }
    for (const Id id : divisors_) add(id, fill("$0.set($1)", {divisor(id), values_[id]}));
    for (const Carry& carry : loop_.carries) body += assign(values_[carry.node], values_[carry.initial]);
    for (const Carry& total : loop_.totals) body += assign(values_[total.node], values_[total.initial]);
    return member_function("void start(At at)", once + each_lane(body));
  }

  std::string read() const {
    std::string body = "    Row row;\n";
    for_ports(loop_, Role::stream, [&](std::size_t port, Id id) {
      body += fill("    row.$0 = $1;\n", {variable(id), access("load", port, "time")});
    });
    if (loop_.clock != no_node) body += fill("    row.clock = Real($0);\n", {clock_of(loop_)});
    return member_function("Row read(At at, int64 time) const", body + "    return row;\n");
  }

  std::string checkpoint() const {
    std::string body;
    for_ports(loop_, Role::checkpoint, [&](std::size_t port, Id id) {
      body += fill("    $0;\n", {access("store", port, "index, " + variable(id))});
    });
    return member_function("void checkpoint(At at, int64 index) const", body);
  }

  std::string restore() const {
    std::string initial;
    std::string loads;
    for (const Carry& state : loop_.replayed) initial += assign(values_[state.node], values_[state.initial]);
    for_ports(loop_, Role::restore, [&](std::size_t port, Id id) {
      loads +=
          fill("    if (index >= 0) state.$0 = $1.items;\n", {variable(id), access("load", port, "index")});
    });
    return member_function("State restore(At at, int64 index) const",
                           "    State state;\n" + each_lane(initial) + loads + "    return state;\n");
  }

  std::string advance() const {
    std::string body = locals(schedule_.replay);
    for (const Carry& state : loop_.replayed)
      body += assign(fill("next.$0[i]", {variable(state.node)}), values_[state.next]);
    return guarded_function("State advance(const Row& row, const State& state, Guard& guard) const",
                            "    State next;\n" + each_lane(body) + "    return next;\n");
  }

  std::string add_up() const {
    std::string body;
    for (const auto [total, initial, part] : loop_.totals) {
      body +=
          fill("      const Real sum$0 = $1 + $2;\n      $2 = op::add_error($1, $2);\n      $1 = sum$0;\n",
               {to_string(total), values_[total], values_[part]});
    }
    return member_function("void add_up()", each_lane(body));
  }

  std::string step() const {
    std::string results;
    std::string body = locals(schedule_.step);
    std::string stores;
    for_ports(loop_, Role::store, [&](std::size_t port, Id id) {
      const std::string out = "out" + to_string(port);
      results += fill("    Values $0;\n", {out});
      body += assign(out + "[i]", values_[id]);
      stores += fill("    $0;\n", {access("store", port, "time, " + out)});
    });
    for (const Carry& carry : loop_.carries)
      body += assign("const Real next" + to_string(carry.node), values_[carry.next]);
    for (const Carry& carry : loop_.carries)
      body += assign(values_[carry.node], "next" + to_string(carry.node));
    return guarded_function("void step(At at, int64 time, const Row& row, const State& state, Guard& guard)",
                            results + each_lane(body) + stores);
  }

  std::string finish() const {
    std::string body;
    for_ports(loop_, Role::last, [&](std::size_t port, Id id) {
      body += variant_.tensors[port].access == Access::folded
                  ? fill("    at.fold($0, $1);\n", {to_string(port), variable(id)})
                  : fill("    if (at.is_active()) $0;\n", {access("store", port, "0, " + variable(id))});
    });
    return member_function("void finish(At at) const", body);
  }

  const ScheduledLoop& schedule_;
  const Loop& loop_;
  const Variant& variant_;
  std::vector<std::string> values_;  ///< How lane i of each node is written.
  std::set<Id> divisors_;
};

constexpr std::string_view epilogue_pattern = R"(#include "kernel/gpu/math.cuh"

struct Epilogue {
  static constexpr int tensor_count = $0, scalar_count = $1;

  template <class Real>
  static TOLVA_DEVICE Real apply(Real x, const Real* tensors, const Real* scalars) {
    using namespace tolva::device;
$2    return $3;
  }
};
)";

}  // namespace

std::string print_kernel(const ScheduledLoop& schedule, const Variant& variant) {
  return KernelPrinter(schedule, variant).print();
}

std::string print_epilogue(const ScheduledLoop& schedule) {
  const Loop& loop = schedule.loop;
  std::vector<std::string> values(loop.graph.size());
  int tensors = -1;
  int scalars = 0;
  for (const auto [role, id] : loop.ports) {
    if (role == Role::store) continue;
    const int index = role == Role::scalar ? scalars++ : tensors++;
    if (id != no_node)
      values[id] =
          index < 0 ? "x" : fill(role == Role::scalar ? "scalars[$0]" : "tensors[$0]", {to_string(index)});
  }
  std::string body;
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    if (node.op == Opcode::constant) values[id] = literal(node.value);
    if (arity(node.op) == 0) continue;
    values[id] = variable(id);
    body += fill("    const Real $0 = $1;\n",
                 {values[id], expression(node, [&](Id operand) { return values[operand]; })});
  }
  return fill(epilogue_pattern,
              {to_string(tensors), to_string(scalars), body, values[loop.ports.back().node]});
}

}  // namespace tolva::detail::kernel
