#include "einsum/order/greedy.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <queue>
#include <random>
#include <tuple>
#include <utility>

namespace tolva::detail::einsum {
namespace {

/// A label that thousands of tensors share would otherwise give millions of pairs.
constexpr int partners_per_label = 12;

template <class T>
using MinQueue = std::priority_queue<T, std::vector<T>, std::greater<>>;

class Greedy {
 public:
  Greedy(Tree& tree, int trial, std::size_t leaves)
      : tree_(tree),
        random_(trial),
        holders_(tree.labels()),
        held_(tree.labels()),
        alive_(tree.size() + leaves),
        scored_with_(alive_.size(), -1) {
    if (trial == 0) return;
    input_weight_ = std::exp2(7 * uniform() - 3);
    noise_ = std::exp2(-9 * uniform());
  }

  int run(std::span<const int> leaves, std::int64_t& work) {
    for (const int node : multiply_twins(leaves)) add(node);
    for (; !pairs_.empty(); ++work) {
      const auto [score, left, right] = pairs_.top();
      pairs_.pop();
      if (!alive_[left] || !alive_[right]) continue;
      alive_[left] = alive_[right] = false;
      add(tree_.join(left, right));
    }
    return multiply_the_rest();
  }

 private:
  double uniform() { return (static_cast<double>(random_() >> 11) + 0.5) * 0x1p-53; }

  /// Tensors with the same labels are always best multiplied first.
  std::vector<int> multiply_twins(std::span<const int> leaves) {
    std::vector<int> distinct;
    std::map<Labels, std::size_t> places;
    for (const int leaf : leaves) {
      if (tree_[leaf].is_sparse()) {
        distinct.push_back(leaf);
        continue;
      }
      Labels labels;
      for (const Leg leg : tree_[leaf].legs) labels.push_back(leg.label);
      const auto [place, is_new] = places.try_emplace(std::move(labels), distinct.size());
      if (is_new) {
        distinct.push_back(leaf);
      } else {
        distinct[place->second] = tree_.join(distinct[place->second], leaf);
      }
    }
    return distinct;
  }

  void add(int node) {
    alive_[node] = true;
    for (const Leg leg : tree_[node].legs) held_[leg.label] = leg.holders;
    for (const Leg leg : tree_[node].legs) {
      if (tree_.in_output(leg.label)) continue;
      std::vector<int>& holders = holders_[leg.label];
      int partners = 0;
      for (auto place = std::ssize(holders); place-- > 0 && partners < partners_per_label;) {
        if (alive_[holders[place]]) {
          score(holders[place], node);
          ++partners;
        } else {
          holders.erase(holders.begin() + place);
        }
      }
      holders.push_back(node);
    }
    for (const Leg leg : tree_[node].legs) held_[leg.label] = 0;
  }

  void score(int other, int node) {
    if (std::exchange(scored_with_[other], node) == node || !tree_.can_join(other, node)) return;
    double size = tree_[node].size;
    for (const Leg leg : tree_[other].legs) {
      if (held_[leg.label] == 0) {
        size *= tree_.extent(leg.label);
      } else if (held_[leg.label] + leg.holders == tree_.holders(leg.label)) {
        size /= tree_.extent(leg.label);
      }
    }
    const double growth = size - input_weight_ * (tree_[node].size + tree_[other].size);
    // On a logarithmic scale, the same noise suits small tensors and large ones.
    const double noise = noise_ > 0 ? noise_ * std::log(-std::log(uniform())) : 0;
    pairs_.emplace(std::copysign(std::log1p(std::abs(growth)), growth) + noise, other, node);
  }

  /// What is left shares no summed label, so the smallest go first.
  int multiply_the_rest() {
    MinQueue<std::pair<double, int>> rest;
    for (int node = 0; node < tree_.size(); ++node) {
      if (alive_[node]) rest.emplace(tree_[node].size, node);
    }
    while (rest.size() > 1) {
      const int left = rest.top().second;
      rest.pop();
      const int joined = tree_.join(left, rest.top().second);
      rest.pop();
      rest.emplace(tree_[joined].size, joined);
    }
    return rest.top().second;
  }

  Tree& tree_;
  std::mt19937_64 random_;
  double input_weight_ = 1;
  double noise_ = 0;
  std::vector<std::vector<int>> holders_;  ///< The nodes that have each label, some no longer alive.
  std::vector<int> held_;                  ///< The legs of the node being added, by label.
  std::vector<bool> alive_;
  std::vector<int> scored_with_;
  MinQueue<std::tuple<double, int, int>> pairs_;
};

}  // namespace

int join_greedily(Tree& tree, std::span<const int> leaves, int trial, std::int64_t& work) {
  return Greedy(tree, trial, leaves.size()).run(leaves, work);
}

}  // namespace tolva::detail::einsum
