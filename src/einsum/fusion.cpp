#include "einsum/fusion.hpp"

#include <algorithm>
#include <utility>

#include "einsum/step.hpp"

namespace tolva::detail::einsum {
namespace {

class Grouper {
 public:
  Grouper(const Tree& tree, double least_saving)
      : tree_(tree), least_saving_(least_saving), groups_(tree.size()) {}

  void add(int node, bool fuses) {
    const Node& step = tree_[node];
    const double products = step.terms * (is_sparse(node) ? density(node) : 1);
    groups_[node] = {{step.left, step.right}, step.sums(), step.sums() ? 2 * products : products, products};
    if (!fuses || is_sparse(node)) return;
    auto [small, large] = std::pair(step.left, step.right);
    if (tree_[small].size > tree_[large].size) std::swap(small, large);
    for (const auto& [child, other] : {std::pair(large, small), std::pair(small, large)}) {
      if (!can_absorb(node, child)) continue;
      const bool same_labels = !step.sums() && tree_[child].size * 1.5 > step.size;
      if (same_labels && groups_[node].members.size() == 2) {
        scale_as_stored(node, child, other);
      } else if (only_scales(child)) {
        multiply_as_loaded(node, child);
      }
    }
  }

  std::vector<Group> take() { return std::move(groups_); }

 private:
  double density(int node) const {
    return std::max(tree_[tree_[node].left].density, tree_[tree_[node].right].density);
  }
  bool is_sparse(int node) const { return density(node) >= 0; }

  bool can_absorb(int node, int child) const {
    if (tree_[child].is_leaf() || is_sparse(child)) return false;
    if (groups_[node].members.size() + groups_[child].members.size() - 1 > 2 + max_extras) return false;
    const double saving = tree_.model().launch + 2 * tree_.model().traffic(tree_[child].size);
    return saving > least_saving_ * std::max(tree_.cost(node), tree_.cost(child));
  }

  /// Whether the node is one tensor times factors that have no further labels.
  bool only_scales(int node) const {
    const auto is_whole = [&](int member) { return tree_[member].size * 1.5 > tree_[node].size; };
    return !groups_[node].sums && std::ranges::any_of(groups_[node].members, is_whole);
  }

  void scale_as_stored(int node, int child, int factor) {
    groups_[node].members = groups_[child].members;
    groups_[node].members.push_back(factor);
    absorb(node, child);
  }

  /// The largest member of the child takes its place, and the others become factors.
  void multiply_as_loaded(int node, int child) {
    std::vector<int> parts = groups_[child].members;
    std::ranges::stable_sort(parts, std::greater(), [&](int part) { return tree_[part].size; });
    std::vector<int>& members = groups_[node].members;
    *std::ranges::find(members, child) = parts.front();
    members.insert(members.end(), parts.begin() + 1, parts.end());
    absorb(node, child);
  }

  void absorb(int node, int child) {
    const Group absorbed = std::exchange(groups_[child], {});
    groups_[node].sums |= absorbed.sums;
    groups_[node].operations += absorbed.operations;
    groups_[node].products += absorbed.products;
  }

  const Tree& tree_;
  double least_saving_;
  std::vector<Group> groups_;
};

}  // namespace

std::vector<Group> group_nodes(const Tree& tree, const std::vector<bool>& fuses, double least_saving) {
  Grouper grouper(tree, least_saving);
  for (int node = tree.operands(); node < tree.size(); ++node) grouper.add(node, fuses[node]);
  return grouper.take();
}

}  // namespace tolva::detail::einsum
