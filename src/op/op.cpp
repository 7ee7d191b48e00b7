#include "tolva/op.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "op/remember.hpp"
#include "op/text.hpp"

namespace tolva {
namespace detail::op {
namespace {

constexpr std::size_t cached_ops = 4096;
constexpr std::size_t cached_results = 4096;

struct Registry {
  ForkSafeMutex mutex;
  std::map<std::string, OperationFactory, std::less<>> factories;
};

Registry& registry() {
  static auto* const all = new Registry;
  return *all;
}

OperationFactory find_factory(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().factories.find(name);
  if (found == registry().factories.end())
    fail<ValueError>("tolva: there is no operation named '", name, "'");
  return found->second;
}

Op from_described(const Described& described) { return {described.name, described.fields}; }

void check_spec(std::string_view operation, std::string_view kind, std::size_t index, const Spec& spec) {
  const std::string role = concat(kind, " ", index);
  check_view(operation, role, {nullptr, spec.dtype, spec.device, spec.shape, Dims(spec.shape.size())});
  std::vector<int> axes(spec.order.empty() ? 0 : spec.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(spec.order, axes)) {
    fail<ValueError>(operation, ": the order of ", role, " must name each of its axes once");
  }
  if (spec.is_number && (spec.rank() > 0 || spec.dtype != DType::float64)) {
    fail<ValueError>(operation, ": ", role, " is passed by value, so it must be one float64");
  }
}

Specs checked_results(const Op& op, const Specs& operands) {
  for (std::size_t index = 0; index < operands.size(); ++index)
    check_spec(op.name(), "operand", index, operands[index]);
  Specs results = op.operation().results(operands);
  for (std::size_t index = 0; index < results.size(); ++index)
    check_spec(op.name(), "result", index, results[index]);
  const auto first = std::ranges::find(operands, false, &Spec::is_number);
  if (first == operands.end()) return results;
  for (const Spec& operand : operands) {
    if (operand.is_number || operand.device == first->device) continue;
    fail<ValueError>(op.name(), ": all operands must be on one device, but there are some on ", first->device,
                     " and on ", operand.device);
  }
  for (Spec& result : results) {
    if (!result.is_number) result.device = first->device;
  }
  return results;
}

}  // namespace

std::shared_ptr<const Specs> find_results(const Op& op, const Specs& operands) {
  if (std::optional<Spec> result = op.operation().result_at_once(operands)) {
    auto results = std::make_shared<Specs>();
    results->push_back(std::move(*result));
    return results;
  }
  static auto* const cache = new BoundedCache<Specs>(cached_results);
  return cache->get(key_of(op, operands),
                    [&] { return std::make_shared<const Specs>(checked_results(op, operands)); });
}

}  // namespace detail::op

void register_operation(std::string_view name, OperationFactory factory) {
  auto& registry = detail::op::registry();
  const std::lock_guard lock(registry.mutex);
  if (!registry.factories.emplace(name, factory).second) {
    detail::fail<ValueError>("tolva: there is already an operation named '", name, "'");
  }
}

Op::Op(std::string_view text) : Op(detail::op::from_described(detail::op::parse(text))) {}

Op::Op(std::string_view name, const Fields& fields) {
  using detail::op::OpState;
  static auto* const cache = new detail::BoundedCache<OpState>(detail::op::cached_ops);
  static std::atomic<std::uint64_t> next_serial = 0;
  const std::string text = detail::op::print(name, fields);
  state_ = cache->get(detail::CacheKey().add(text), [&] {
    std::unique_ptr<Operation> operation = detail::op::find_factory(name)(fields);
    if (const std::string* key = fields.unread())
      detail::fail<ValueError>(name, ": there is no field '", *key, "'");
    operation->text_ = text;
    detail::held_bytes += 3 * text.size();  // With the key. The structure of a block tensor makes it long.
    return std::make_shared<const OpState>(OpState{std::string(name), text, std::hash<std::string>()(text),
                                                   next_serial++, std::move(operation)});
  });
}

const std::string& Op::name() const { return state_->name; }
const std::string& Op::text() const { return state_->text; }
std::string Op::bytes() const { return std::string(detail::op::format_mark) + text(); }
std::size_t Op::hash() const { return state_->hash; }
bool Op::operator==(const Op& other) const { return state_ == other.state_ || text() == other.text(); }
const Operation& Op::operation() const { return *state_->operation; }

Specs Op::results(const Specs& operands) const { return *detail::op::find_results(*this, operands); }

Modes Op::modes(const Specs& operands) const {
  detail::op::find_results(*this, operands);
  Modes modes = operation().modes(operands);
  modes.linear.resize(operands.size());
  return modes;
}

Flags Op::reads(const Specs& operands) const {
  detail::op::find_results(*this, operands);
  return operation().reads(operands);
}

}  // namespace tolva
