// The state of a group that uses a network, and the steps that its algorithms have in common.
#pragma once

#include <array>
#include <memory>

#include "bootstrap/store_client.h"
#include "collectives/reducer.h"
#include "engines/network_engine.h"
#include "engines/rounds.h"

namespace ucc_safe {

// The tag and the buffers of one of the chunks that a Pipeline has in flight.
struct Slot {
  static constexpr std::size_t kBytes = kMiB;  // algorithms fit each buffer in this

  int tag = 0;
  std::size_t chunk = 0;
  Scratch partials;
  Scratch incoming;
  Scratch results;
  std::vector<ConstBytes> inputs;
  std::vector<Bytes> outputs;
};

// Data crosses the network once per node, not once per rank. Without shared memory, each rank is a
// node of its own. Used by one thread at a time.
class NetworkWorkspace {
 public:
  // The most data that can travel inside the check.
  static constexpr std::size_t kInlineBytes = 8 * kKiB;

  NetworkWorkspace(const GroupInfo& group_info, const Topology& topology);
  NetworkWorkspace(const NetworkWorkspace&) = delete;
  NetworkWorkspace& operator=(const NetworkWorkspace&) = delete;

  // The check and the commit, in records.cpp. Each rank passes a checksummed record to its node's
  // first rank. Those merge theirs along the Tree, and share the result with their nodes.
  void begin_op();
  // Call before moving any data. It throws CallHeader::Disagreement.
  Task check();
  // A check that carries the data, and so needs no commit. The ranks' `own` are reduced to a
  // partial result, or else concatenated by node and then by rank. That gives `size` bytes at
  // inline_result(), which stay valid until the next step.
  Task check_with(ConstBytes own, bool reduces, std::size_t size);
  const std::byte* inline_result() const { return result_->payload; }
  // A rank whose transfer has failed never joins this, so no other returns what it forwarded.
  Task commit();

  Task transfer(const Step& step);
  Task exchange(int tag, int peer, ConstBytes out, Bytes in);

  // These take a part for each of the node's first few ranks. The first reduces the node's inputs
  // for each part on its rank, and the second copies each part from its rank to the others.
  Task reduce_on_node(std::span<const ConstBytes> parts, std::byte* partial);
  Task share_on_node(std::span<const Bytes> parts);

  // The rank on node `at` that handles the part of `owner`. On its own node, that is the owner.
  int proxy(int owner, int at) const { return nodes[at][local_ranks_[owner] % nodes[at].size()]; }
  // Whether inputs may cross the network as they are, without becoming partial results first.
  bool sends_raw() const {
    return std::ssize(nodes) == size && reducer.reduction.op != Operator::PremulSum;
  }
  // Whether summing in a Tree of the nodes gives the bits that the order of sums asks for.
  bool can_sum_in_tree() const {
    return nodes_are_hosts_ || size == 2 || !kernels::is_float(reducer.reduction.scalar);
  }

  NetworkEngine& engine;
  const int rank;
  const int size;
  const Nodes nodes;
  int node = 0;  // this rank's
  int local_rank = 0;
  std::size_t smallest_node = SIZE_MAX;
  // The ranks of all nodes, in runs whose proxies on this node are its first, second, ... rank.
  std::vector<std::span<const int>> batches;
  std::size_t most_batches = 0;   // on any node
  std::vector<Tree::Join> joins;  // of this node
  CallHeader header;
  Reducer reducer;
  std::array<Slot, 8> slots;
  Scratch packed;    // for an algorithm that runs another one
  Scratch gathered;  // likewise
  std::uint64_t library_sums = 0;

 private:
  struct Record {
    ConstBytes used() const { return bytes_of(*this).first(offsetof(Record, payload) + size); }

    std::uint64_t checksum = 0;
    std::uint64_t size = 0;  // of the payload
    Summary summary;
    std::byte payload[kInlineBytes]{};
  };

  Task run_round();
  Task exchange_records(bool reduces);
  Task exchange_record(int peer, bool sends, bool receives);
  void merge(const Record& other, bool is_left, bool reduces);
  std::uint64_t checksum_of(const Record& record, int writer) const;

  const bool nodes_are_hosts_;
  std::vector<int> local_ranks_;    // each rank's index on its node
  std::unique_ptr<Rounds> rounds_;  // unless this rank is alone on its node
  Record own_;
  Record incoming_;
  const Record* result_ = &own_;
  std::uint64_t exchanges_ = 0;
  bool needs_check_ = false;
  bool needs_commit_ = false;
};

}  // namespace ucc_safe
