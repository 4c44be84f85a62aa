// The binary tree over hosts that defines the order of sums, and the steps that follow it.
#pragma once

#include <vector>

namespace ucc_safe {

// With 2^k + r leaves, the first 2r are joined in pairs, which leaves a complete tree. Six leaves
// give ((0 + 1) + (2 + 3)) + (4 + 5).
class Tree {
 public:
  struct Range {
    int first = 0;
    int end = 0;
  };

  // A leaf's step towards the root, in which its subtree is joined with the sibling.
  struct Join {
    int partner = 0;  // a leaf of the sibling, which takes the same step
    Range own;
    Range sibling;
    // Joins one of the first pairs. Its right leaf takes no other step, and gets the result from
    // the left one at the end.
    bool is_fold = false;

    bool is_left() const { return own.first < sibling.first; }
    bool sends() const { return !is_fold || !is_left(); }
    bool receives() const { return !is_fold || is_left(); }
  };

  explicit Tree(int leaves);

  // The first leaf of a subtree's right child.
  int middle(Range subtree) const;
  std::vector<Join> joins(int leaf) const;

 private:
  // These convert between leaves and positions in the complete tree.
  int position(int leaf) const { return leaf < 2 * pairs_ ? leaf / 2 : leaf - pairs_; }
  int first_leaf(int position) const {
    return position < pairs_ ? 2 * position : position + pairs_;
  }

  int width_;  // of the complete tree
  int pairs_;
};

}  // namespace ucc_safe
