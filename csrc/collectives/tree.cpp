#include "collectives/tree.h"

#include <bit>

namespace ucc_safe {

Tree::Tree(int leaves)
    : width_(static_cast<int>(std::bit_floor(static_cast<unsigned>(leaves)))),
      pairs_(leaves - width_) {}

int Tree::middle(Range subtree) const {
  const auto [first, end] = subtree;
  return end - first == 2 ? first + 1 : first_leaf((position(first) + position(end)) / 2);
}

std::vector<Tree::Join> Tree::joins(int leaf) const {
  std::vector<Join> joins;
  if (leaf < 2 * pairs_) {
    const int partner = leaf ^ 1;
    joins.push_back({partner, {leaf, leaf + 1}, {partner, partner + 1}, true});
    if (!joins[0].is_left()) {
      return joins;
    }
  }
  for (int width = 1; width < width_; width *= 2) {
    const auto subtree = [&](int at) {
      const int first = at / width * width;
      return Range{first_leaf(first), first_leaf(first + width)};
    };
    const int own = position(leaf);
    joins.push_back({first_leaf(own ^ width), subtree(own), subtree(own ^ width)});
  }
  return joins;
}

}  // namespace ucc_safe
