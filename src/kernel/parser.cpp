#include "kernel/parser.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numbers>
#include <optional>
#include <utility>

#include "core/message.hpp"
#include "kernel/lexer.hpp"

namespace tolva::detail::kernel {
namespace {

/// Whether `word` is one of `words`, which has a space on both sides of each.
bool is_among(std::string_view word, std::string_view words) {
  return !word.empty() && words.find(" " + std::string(word) + " ") != std::string_view::npos;
}

bool is_type(std::string_view word) { return word == "float" || word == "double" || word == "auto"; }

bool is_keyword(std::string_view word) {
  return is_among(
      word,
      " auto bool break case char const continue default do double else enum extern float for goto if"
      " inline int long register return short signed sizeof static struct switch typedef union"
      " unsigned void volatile while ");
}

/// The function that `word` names, perhaps as C does. Empty if there is none.
std::string_view function_named(std::string_view word) {
  constexpr std::string_view functions =
      " abs sign isnan relu min max clamp floor ceil round sqrt rsqrt exp exp2 expm1 log log2 log1p pow sin "
      "cos"
      " tan atan atan2 sinh cosh tanh erf sigmoid softplus clamp_finite surrogate with_slope detach"
      " zero_absorbs step sum mean amax amin ";
  if (!is_among(word, functions) && word.ends_with('f')) word.remove_suffix(1);
  if (is_among(word, " fabs fmin fmax ")) word.remove_prefix(1);
  return is_among(word, functions) ? word : std::string_view();
}

Opcode opcode_of(std::string_view function) {
  int op = 0;
  while (name(static_cast<Opcode>(op)) != function) ++op;
  return static_cast<Opcode>(op);
}

int argument_count(std::string_view function) {
  if (function == "step") return 0;
  return is_among(function, " sign isnan relu sum mean amax amin ") ? 1 : arity(opcode_of(function));
}

std::optional<double> constant_named(std::string_view word) {
  if (word == "M_PI") return std::numbers::pi;
  if (word == "INFINITY") return std::numeric_limits<double>::infinity();
  return std::nullopt;
}

struct Infix {
  std::string_view text;
  int precedence;
  Opcode op;
  bool swapped = false;
};

// clang-format off
constexpr std::array<Infix, 12> infix_operators = {{
    {"||", 1, Opcode::either}, {"&&", 2, Opcode::both}, {"==", 3, Opcode::equal}, {"!=", 3, Opcode::not_equal},
    {"<", 4, Opcode::less}, {"<=", 4, Opcode::less_equal}, {">", 4, Opcode::less, true}, {">=", 4, Opcode::less_equal, true},
    {"+", 5, Opcode::add}, {"-", 5, Opcode::subtract}, {"*", 6, Opcode::multiply}, {"/", 6, Opcode::divide}}};
// clang-format on

const Infix* find_infix(std::string_view text) {
  const auto* found = std::ranges::find(infix_operators, text, &Infix::text);
  return found == infix_operators.end() ? nullptr : found;
}

enum class Kind : std::uint8_t { input, param, state, output, constant, local };

std::string_view describe(Kind kind) {
  constexpr std::array<std::string_view, 6> words = {"an input",  "a param", "a state",
                                                     "an output", "const",   "a variable"};
  return words[static_cast<int>(kind)];
}

struct Variable {
  std::string_view name;
  Kind kind;
  int hidden = -1;               ///< The outer variable of the same name.
  std::string_view half_set_by;  ///< The last `if` that set it on one side only.
};

/// Reads and executes at once: each variable holds the node of its present value, and an `if` runs both sides
/// and selects.
class Parser {
 public:
  Parser(std::string_view operation, std::string_view source, bool timed)
      : operation_(operation), lexer_(operation, source), timed_(timed) {}

  Function parse(const ScanSignature& signature) {
    for (const std::string& name : signature.inputs) declare_outer(name, Kind::input);
    for (const std::string& name : signature.params) declare_outer(name, Kind::param);
    for (const std::string& name : signature.state) declare_outer(name, Kind::state);
    for (const std::string& name : signature.outputs) {
      const bool is_state = visible_.contains(name) && variables_[visible_[name]].kind == Kind::state;
      if (!is_state || std::ranges::count(signature.outputs, name) > 1) declare_outer(name, Kind::output);
    }
    while (lexer_.peek().kind != Token::Kind::end) statement();
    for (const std::string& name : signature.outputs) function_.results.push_back(final_value(name));
    for (const std::string& name : signature.state) function_.results.push_back(final_value(name));
    if (reductions_ > 0) {
      const auto states = std::span(function_.arguments).last(signature.state.size());
      function_.as_wide_as = function_.results;
      std::ranges::copy(states, function_.as_wide_as.end() - std::ssize(states));
      for (std::size_t index = 0; index < signature.outputs.size(); ++index) {
        const auto state = std::ranges::find(signature.state, signature.outputs[index]);
        if (state != signature.state.end())
          function_.as_wide_as[index] = states[state - signature.state.begin()];
      }
    }
    return std::move(function_);
  }

 private:
  Graph& graph() { return function_.graph; }

  void declare_outer(std::string_view name, Kind kind) {
    if (!is_identifier(name) || is_keyword(name)) {
      fail<ValueError>(operation_, ": the name of ", describe(kind),
                       " must be a C identifier and no keyword, but is ", quote(name));
    }
    if (visible_.contains(name)) fail<ValueError>(operation_, ": the name ", quote(name), " is listed twice");
    declare(name, kind);
    if (kind != Kind::output) function_.arguments.push_back(values_.back() = graph().argument());
  }

  void declare(std::string_view name, Kind kind) {
    const auto outer = visible_.find(name);
    variables_.push_back({name, kind, outer == visible_.end() ? -1 : outer->second});
    values_.push_back(no_node);
    visible_[name] = static_cast<int>(variables_.size()) - 1;
  }

  Id final_value(std::string_view name) {
    const int index = visible_[name];
    if (values_[index] != no_node) return values_[index];
    const std::string_view branch = variables_[index].half_set_by;
    if (branch.empty())
      lexer_.refuse(lexer_.peek().text, concat("the output ", quote(name), " is never set"));
    lexer_.refuse(branch, concat("the output ", quote(name), " is not set on every path through this 'if'"));
  }

  int find(std::string_view name) const {
    const auto found = visible_.find(name);
    if (found == visible_.end()) lexer_.refuse(name, concat("unknown name ", quote(name)));
    return found->second;
  }

  Id read(std::string_view name) const {
    const Id value = values_[find(name)];
    if (value == no_node) lexer_.refuse(name, concat(quote(name), " is read before it is set on every path"));
    return value;
  }

  std::string_view take_name(std::string_view what) {
    const Token& token = lexer_.peek();
    if (is_among(token.text, " for while do goto ")) {
      lexer_.refuse(token.text, concat("the language has no loops, so no ", quote(token.text)));
    }
    if (token.kind != Token::Kind::name || is_keyword(token.text)) lexer_.expected(what);
    return lexer_.take().text;
  }

  template <class Parse>
  auto nested(Parse parse) {
    if (++depth_ > max_nesting) {
      lexer_.refuse(lexer_.peek().text, concat("nesting may be ", max_nesting, " deep but is deeper"));
    }
    const auto result = parse();
    --depth_;
    return result;
  }

  void statement() {
    const std::string_view word = lexer_.peek().text;
    if (word == "if") {
      branch();
    } else if (word == "{") {
      scope();
    } else if (word == "const" || is_type(word)) {
      declaration();
    } else if (!lexer_.accept(";")) {
      assignment();
    }
  }

  /// A block, or the single statement under an `if`.
  void scope() {
    const int outer_start = std::exchange(scope_start_, static_cast<int>(variables_.size()));
    nested([&] {
      if (!lexer_.accept("{")) {
        statement();
        return 0;
      }
      while (lexer_.peek().text != "}" && lexer_.peek().kind != Token::Kind::end) statement();
      lexer_.expect("}");
      return 0;
    });
    for (; std::ssize(variables_) > scope_start_; variables_.pop_back(), values_.pop_back()) {
      const Variable& variable = variables_.back();
      visible_[variable.name] = variable.hidden;
      if (variable.hidden < 0) visible_.erase(variable.name);
    }
    scope_start_ = outer_start;
  }

  void branch() {
    const std::string_view keyword = lexer_.take().text;
    lexer_.expect("(");
    const Id condition = expression();
    lexer_.expect(")");
    std::vector<Id> taken = values_;
    scope();
    std::swap(taken, values_);
    if (lexer_.accept("else")) scope();
    for (std::size_t index = 0; index < values_.size(); ++index) {
      Id& value = values_[index];
      if (value == taken[index]) continue;
      if (value != no_node && taken[index] != no_node) {
        value = graph().make(Opcode::select, condition, taken[index], value);
      } else {
        value = no_node;
        variables_[index].half_set_by = keyword;
      }
    }
  }

  void declaration() {
    const Kind kind = lexer_.accept("const") ? Kind::constant : Kind::local;
    if (!is_type(lexer_.peek().text)) lexer_.expected("'float', 'double' or 'auto'");
    lexer_.take();
    do {
      const std::string_view name = take_name("a name");
      if (const auto old = visible_.find(name); old != visible_.end()) {
        const Kind old_kind = variables_[old->second].kind;
        if (old_kind <= Kind::output || old->second >= scope_start_) {
          lexer_.refuse(name,
                        concat(quote(name), " cannot be declared, since it is already ", describe(old_kind)));
        }
      }
      declare(name, kind);
      if (lexer_.accept("=")) values_.back() = expression();
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  void assignment() {
    const std::string_view name = take_name("a statement");
    const int index = find(name);
    const Kind kind = variables_[index].kind;
    const std::string_view symbol = lexer_.peek().text;
    if (!is_among(symbol, " = += -= *= /= ")) lexer_.expected("an assignment");
    if (kind == Kind::input || kind == Kind::param || kind == Kind::constant) {
      lexer_.refuse(name, concat(quote(name), " cannot be assigned to, since it is ", describe(kind)));
    }
    lexer_.take();
    const Id value = expression();
    values_[index] =
        symbol == "=" ? value : graph().make(find_infix(symbol.substr(0, 1))->op, read(name), value);
    lexer_.expect(";");
  }

  Id inner_expression() {
    return nested([&] { return expression(); });
  }

  Id expression() {
    const Id condition = binary(1);
    if (!lexer_.accept("?")) return condition;
    const Id taken = inner_expression();
    lexer_.expect(":");
    const Id otherwise = inner_expression();
    return graph().make(Opcode::select, condition, taken, otherwise);
  }

  Id binary(int precedence) {
    Id left = unary();
    while (true) {
      const Infix* infix = find_infix(lexer_.peek().text);
      if (infix == nullptr || infix->precedence < precedence) return left;
      lexer_.take();
      const Id right = binary(infix->precedence + 1);
      left = infix->swapped ? graph().make(infix->op, right, left) : graph().make(infix->op, left, right);
    }
  }

  Id unary() {
    const auto operand = [&] { return nested([&] { return unary(); }); };
    if (lexer_.accept("+")) return operand();
    if (lexer_.accept("-")) return graph().make(Opcode::negate, operand());
    if (lexer_.accept("!")) return graph().is_false(operand());
    if (lexer_.peek().kind == Token::Kind::number) return graph().constant(lexer_.take().value);
    if (lexer_.accept("(")) {
      // A cast changes nothing, since both types mean the compute type.
      if (lexer_.accept("float") || lexer_.accept("double")) {
        lexer_.expect(")");
        return operand();
      }
      const Id value = inner_expression();
      lexer_.expect(")");
      return value;
    }
    const std::string_view name = take_name("a value");
    if (lexer_.accept("(")) return call(name);
    const std::optional<double> constant = constant_named(name);
    return constant && !visible_.contains(name) ? graph().constant(*constant) : read(name);
  }

  Id call(std::string_view word) {
    const std::string_view function = function_named(word);
    if (function.empty()) lexer_.refuse(word, "unknown function " + quote(word));
    std::vector<Id> operands;
    if (lexer_.peek().text != ")") {
      do {
        operands.push_back(inner_expression());
      } while (lexer_.accept(","));
    }
    lexer_.expect(")");
    const int count = argument_count(function);
    if (std::ssize(operands) != count) {
      lexer_.refuse(word, concat(quote(word), " takes ", count, count == 1 ? " argument" : " arguments",
                                 " but is given ", operands.size()));
    }
    if (function == "with_slope" && !is_function_of(operands[1], operands[0]))
      lexer_.refuse(word, "a slope must be a function of the first argument, with all else in it detached");
    if (function == "step") return clock(word);
    operands.resize(3, no_node);
    const Id x = operands[0];
    if (is_among(function, " sum mean amax amin ")) return reduction(word, function, x);
    if (function == "sign") return graph().sign(x);
    if (function == "isnan") return graph().make(Opcode::not_equal, x, x);
    if (function == "relu") return relu(x);
    if (function == "softplus") return softplus(x);
    return graph().make(opcode_of(function), x, operands[1], operands[2]);
  }

  Id clock(std::string_view word) {
    if (!timed_) lexer_.refuse(word, "only a scan has steps, so an element-wise kernel cannot call step()");
    if (function_.clock == no_node) function_.clock = graph().argument();
    return function_.clock;
  }

  Id reduction(std::string_view word, std::string_view function, Id x) {
    if (++reductions_ > max_reductions)
      lexer_.refuse(word, concat("a kernel may have ", max_reductions, " reductions but has more"));
    if (function == "amax") return graph().make(Opcode::row_max, x);
    if (function == "amin")
      return graph().make(Opcode::negate, graph().make(Opcode::row_max, graph().make(Opcode::negate, x)));
    const Id sum = graph().make(Opcode::row_sum, x);
    if (function == "sum") return sum;
    return graph().make(Opcode::divide, sum, graph().make(Opcode::row_sum, graph().constant(1)));
  }

  /// Whether every gradient of `y` passes through `x`. Of any other slope, mixed second derivatives would
  /// depend on their order.
  bool is_function_of(Id y, Id x) {
    std::vector<bool> reached(y + 1);
    reached[y] = true;
    for (Id id = y; id >= 0; --id) {
      const Node& node = graph()[id];
      if (!reached[id] || id == x || id == function_.clock || node.op == Opcode::detach) continue;
      if (node.op == Opcode::argument || is_reduction(node.op)) return false;
      for (const Id operand : node.operands()) reached[operand] = true;
    }
    return true;
  }

  /// Not max(x, 0), which would share the gradient at 0.
  Id relu(Id x) {
    const Id zero = graph().constant(0);
    return graph().make(Opcode::select, graph().make(Opcode::less_equal, x, zero), zero, x);
  }

  /// Linear above 20, as in torch.
  Id softplus(Id x) {
    const Id curve = graph().make(Opcode::softplus, x);
    return graph().make(Opcode::select, graph().make(Opcode::less, graph().constant(20), x), x, curve);
  }

  std::string_view operation_;
  Lexer lexer_;
  bool timed_;
  Function function_;
  std::vector<Variable> variables_;
  std::vector<Id> values_;
  std::map<std::string_view, int> visible_;
  int scope_start_ = 0;
  int depth_ = 0;
  int reductions_ = 0;
};

}  // namespace

Function parse(std::string_view operation, std::string_view source, const ScanSignature& signature,
               bool timed) {
  if (source.size() > max_source_bytes) {
    fail<ValueError>(operation, ": the source may have 64 KiB (", max_source_bytes, " bytes) but has ",
                     source.size(), " bytes");
  }
  const std::size_t results = signature.state.size() + signature.outputs.size();
  const std::size_t names = signature.inputs.size() + signature.params.size() + results;
  if (names > max_names)
    fail<ValueError>(operation, ": a kernel may have ", max_names, " operands but has ", names);
  if (signature.inputs.empty()) fail<ValueError>(operation, ": a kernel needs an input but has none");
  if (results == 0) fail<ValueError>(operation, ": a kernel needs an output but has none");
  return Parser(operation, source, timed).parse(signature);
}

}  // namespace tolva::detail::kernel
