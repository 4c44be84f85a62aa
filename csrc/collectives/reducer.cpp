#include "collectives/reducer.h"

namespace ucc_safe {
namespace {

using kernels::Stage;

constexpr std::size_t kTileBytes = 8 * kKiB;  // so that a tree's partial results stay in the cache

}  // namespace

struct Reducer::Tile {
  Sources sources;
  bool is_raw = false;
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

Stage Reducer::stage(bool is_raw, bool is_last) {
  return is_raw ? (is_last ? Stage::Whole : Stage::First) : (is_last ? Stage::Last : Stage::Middle);
}

std::size_t Reducer::widened(std::size_t bytes) const {
  return bytes / kernels::scalar_size(reduction.scalar) * kernels::partial_size(reduction);
}

std::size_t Reducer::fitting(std::size_t room) const {
  return std::max<std::size_t>(room / widened(kCacheLine), 1) * kCacheLine;
}

void Reducer::reduce(Stage stage, Sources sources, std::byte* out, std::size_t bytes) const {
  std::vector<double> factors;
  if (reduction.op == Operator::PremulSum && kernels::reads_scalars(stage)) {
    for (const Fingerprint& one : header_.all) {
      factors.push_back(one.factor);
    }
  }
  if (bytes > 0) {
    kernels::reduce(reduction, stage, sources, factors, out,
                    bytes / kernels::scalar_size(reduction.scalar));
  }
}

void Reducer::widen(ConstBytes own, std::byte* partial) const {
  const std::array sources{own.data()};
  kernels::reduce(reduction, Stage::First, sources, {&header_.own.factor, 1}, partial,
                  own.size() / kernels::scalar_size(reduction.scalar));
}

void Reducer::finish(const std::byte* partial, Bytes out) const {
  reduce(Stage::Last, {&partial, 1}, out.data(), out.size());
}

void Reducer::reduce_in_order(bool is_raw, Sources sources, std::byte* out, std::size_t bytes) {
  if (hosts_.size() == 1 || sources.size() == 2) {
    return reduce(stage(is_raw, true), sources, out, bytes);
  }
  std::byte* const spare = partials_.reserve(kTileBytes * (std::bit_width(hosts_.size()) + 1));
  const std::size_t step = fitting(kTileBytes);
  for (std::size_t offset = 0; offset < bytes; offset += step) {
    reduce_subtree({sources, is_raw, offset, std::min(step, bytes - offset)},
                   {0, static_cast<int>(hosts_.size())}, spare, out + offset);
  }
}

// Returns where the partial result is. The root has an `out`, and writes the final result there.
// `spare` has room for one tile per level.
const std::byte* Reducer::reduce_subtree(const Tile& tile, Tree::Range hosts, std::byte* spare,
                                         std::byte* out) {
  if (hosts.end - hosts.first == 1) {
    of_host_.clear();
    for (const int source : hosts_[hosts.first]) {
      of_host_.push_back(tile.sources[source] + (tile.is_raw ? tile.offset : widened(tile.offset)));
    }
    if (of_host_.size() == 1 && (!tile.is_raw || widened(tile.bytes) == tile.bytes)) {
      return of_host_[0];
    }
    reduce(stage(tile.is_raw, false), of_host_, spare, tile.bytes);
    return spare;
  }
  const int middle = tree_.middle(hosts);
  const std::array children{reduce_subtree(tile, {hosts.first, middle}, spare, nullptr),
                            reduce_subtree(tile, {middle, hosts.end}, spare + kTileBytes, nullptr)};
  reduce(stage(false, out != nullptr), children, out != nullptr ? out : spare, tile.bytes);
  return spare;
}

}  // namespace ucc_safe
