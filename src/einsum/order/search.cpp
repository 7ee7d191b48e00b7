#include "einsum/order/search.hpp"

#include <algorithm>
#include <numeric>

#include "core/cache.hpp"
#include "core/message.hpp"
#include "einsum/order/exact.hpp"
#include "einsum/order/greedy.hpp"

namespace tolva::detail::einsum {
namespace {

/// The most operands for which "optimal" is exact. Each one more takes three times as long.
constexpr int optimal_operands = 18;

/// Limits on a search. They count work rather than time, so that its result is repeatable.
struct Effort {
  int trials;
  std::int64_t pairs;     ///< Scored over all greedy trials.
  std::size_t finalists;  ///< The best trials, which are refined.
  int subtrees;           ///< Tried for each finalist.
  int final_subtrees;     ///< Wider ones, tried for the winner.
};

constexpr Effort usual_effort{64, 150'000, 4, 600, 120};
constexpr Effort utmost_effort{512, 2'000'000, 24, 2000, 2000};

/// Scoring one pair takes about as long as this many multiply-adds.
constexpr double cost_of_a_pair = 1e4;

std::vector<int> first_numbers(std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Tree restart_and_refine(const Tree& start, Effort effort, bool stop_when_cheap) {
  const std::vector<int> leaves = first_numbers(start.operands());
  std::vector<std::pair<double, Tree>> best;
  std::int64_t work = 0;
  const auto searched_enough = [&] {
    return stop_when_cheap && best.front().first < cost_of_a_pair * static_cast<double>(work);
  };
  for (int trial = 0; trial < effort.trials && work < effort.pairs; ++trial) {
    if (trial >= 8 && searched_enough()) break;
    Tree tree = start;
    join_greedily(tree, leaves, trial, work);
    work += start.operands();
    const double cost = tree.cost();
    const auto place = std::ranges::upper_bound(best, cost, {}, &std::pair<double, Tree>::first);
    if (place != best.begin() && std::prev(place)->first == cost) continue;
    best.emplace(place, cost, std::move(tree));
    if (best.size() > effort.finalists) best.pop_back();
  }
  const bool cheap = searched_enough();
  for (auto& [cost, tree] : best) {
    refine(tree, cheap ? 6 : 8, effort.subtrees);
    if (!cheap) refine_at_random(tree, 7, std::min(effort.subtrees / 2, 4 * tree.operands()));
    cost = tree.cost();
  }
  Tree& winner = std::ranges::min_element(best, {}, &std::pair<double, Tree>::first)->second;
  refine(winner, cheap ? 8 : 10, effort.final_subtrees);
  return std::move(winner);
}

int join_all(Tree& tree, std::span<const int> leaves, bool exactly, bool fuses) {
  if (leaves.size() == 2) return tree.join(leaves[0], leaves[1]);
  if (exactly) return tree.join(leaves, exact_order(tree, leaves, fuses).order);
  std::int64_t work = 0;
  return join_greedily(tree, leaves, 0, work);
}

Order search(Tree tree, Optimize optimize, bool fuses) {
  const int operands = tree.operands();
  const bool optimal = optimize == Optimize::optimal;
  if (optimize == Optimize::none) {
    for (int operand = 1, chain = 0; operand < operands; ++operand) chain = tree.join(chain, operand);
  } else if (optimize == Optimize::greedy || operands <= (optimal ? optimal_operands : exact_operands)) {
    join_all(tree, first_numbers(operands), optimize != Optimize::greedy, fuses);
  } else {
    tree = restart_and_refine(tree, optimal ? utmost_effort : usual_effort, !optimal);
  }
  return tree.order();
}

/// An entry of more than two positions leaves the order among them to us.
Order follow(Tree tree, const Path& path) {
  std::vector<int> current = first_numbers(tree.operands());
  for (std::size_t entry = 0; entry < path.size(); ++entry) {
    std::vector<int> positions = path[entry];
    std::ranges::sort(positions);
    if (positions.empty()) fail<ValueError>("einsum: entry ", entry, " of the path is empty");
    if (positions.front() < 0 || positions.back() >= std::ssize(current)) {
      fail<ValueError>("einsum: entry ", entry, " of the path must name positions from 0 to ",
                       current.size() - 1, " but has ",
                       positions.front() < 0 ? positions.front() : positions.back());
    }
    if (const auto twice = std::ranges::adjacent_find(positions); twice != positions.end()) {
      fail<ValueError>("einsum: entry ", entry, " of the path names position ", *twice, " twice");
    }
    std::vector<int> leaves;
    for (const int position : positions) {
      const auto place = current.begin() + position - std::ssize(leaves);
      leaves.push_back(*place);
      current.erase(place);
    }
    current.push_back(join_all(tree, leaves, leaves.size() <= exact_operands, false));
  }
  if (current.size() != 1) {
    fail<ValueError>("einsum: a path must end with one tensor but this leaves ", current.size());
  }
  Order order;
  for (int node = tree.operands(); node < tree.size(); ++node) {
    order.push_back({tree[node].left, tree[node].right});
  }
  return order;
}

}  // namespace

std::shared_ptr<const Order> find_order(const Network& network, const CostModel& model,
                                        const EinsumOptions& options, bool fuses) {
  if (options.path) return std::make_shared<const Order>(follow(Tree(network, model), *options.path));
  const auto make = [&] {
    return std::make_shared<const Order>(search(Tree(network, model), options.optimize, fuses));
  };
  if (network.inputs.size() <= 2) return make();
  static auto* const cache = new BoundedCache<Order>(256);
  CacheKey key;
  key.add(network.inputs, network.output, network.extents, network.entries, model.element,
          model.cached_elements, options.optimize, fuses);
  return cache->get(key, make);
}

Path to_path(const Order& order) {
  if (order.empty()) return {{0}};
  std::vector<int> current = first_numbers(order.size() + 1);
  Path path;
  for (const auto [left, right] : order) {
    const auto low = std::ranges::lower_bound(current, std::min(left, right)) - current.begin();
    const auto high = std::ranges::lower_bound(current, std::max(left, right)) - current.begin();
    current.erase(current.begin() + high);
    current.erase(current.begin() + low);
    current.push_back(static_cast<int>(order.size() + path.size() + 1));
    path.push_back({static_cast<int>(low), static_cast<int>(high)});
  }
  return path;
}

}  // namespace tolva::detail::einsum
