#include "engines/ucc/ucc_engine.h"

#include <dlfcn.h>

#include "common/log.h"
#include "engines/network_engine.h"
#include "engines/ucc/context.h"
#include "engines/ucc/messages.h"
#include "engines/ucc/rdma.h"
#include "engines/ucc/worker.h"

namespace ucc_safe {
namespace {

// The send or receive buffers of an alltoallv. UCC takes one base pointer and displacements, so the
// lowest address is the base.
class AlltoallvBuffers {
 public:
  explicit AlltoallvBuffers(int size) : counts_(size), displacements_(size) {}

  template <typename PartOf>
  ucc_coll_buffer_info_v_t describe(ucc_memory_type_t memory, PartOf part_of) {
    auto base = UINTPTR_MAX;
    for (std::size_t member = 0; member < counts_.size(); ++member) {
      const ConstBytes part = part_of(member);
      counts_[member] = part.size();
      displacements_[member] = reinterpret_cast<std::uintptr_t>(part.data());
      base = part.empty() ? base : std::min(base, displacements_[member]);
    }
    for (std::size_t member = 0; member < counts_.size(); ++member) {
      displacements_[member] = counts_[member] == 0 ? 0 : displacements_[member] - base;
    }
    void* buffer =
        base == UINTPTR_MAX ? this : reinterpret_cast<void*>(base);  // NOLINT(*-int-to-ptr)
    return {buffer, counts_.data(), displacements_.data(), UCC_DT_UINT8, memory};
  }

 private:
  std::vector<ucc_count_t> counts_;
  std::vector<ucc_aint_t> displacements_;
};

class UccTransport final : public Transport {
 public:
  UccTransport(const ucc::Config& config, Vote& vote, ucc_memory_type_t memory)
      : memory_(memory),
        context_(config, vote, false),
        out_(vote.group_info().size()),
        in_(vote.group_info().size()) {}

  Task exchange(const Round& round) override {
    args_ = {};
    args_.mask = UCC_COLL_ARGS_FIELD_FLAGS;
    args_.flags = UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    args_.coll_type = UCC_COLL_TYPE_ALLTOALLV;
    args_.src.info_v =
        out_.describe(memory_, [&](std::size_t member) { return round.out[member]; });
    args_.dst.info_v = in_.describe(memory_, [&](std::size_t member) {
      return ConstBytes(round.in[member].into, round.in[member].size);
    });
    return context_.run(args_);
  }

  void poll_ignoring_errors() override { context_.poll_ignoring_errors(); }
  void release() override { context_.release(); }

 private:
  const ucc_memory_type_t memory_;  // explicit: without its CUDA plugin, UCC would guess host
  ucc::Context context_;
  AlltoallvBuffers out_;
  AlltoallvBuffers in_;
  ucc_coll_args_t args_{};
};

class UccEngine final : public NetworkEngine {
 public:
  // The channel is created first: unlike a context, it can be destroyed if a rank declines.
  UccEngine(const ucc::Config& config, const EngineSetup& setup,
            const std::shared_ptr<ucc::Worker>& worker)
      : config_(config),
        rank_(setup.group_info.rank),
        has_own_sums_(setup.job.settings().ucc_reductions),
        channel_(worker, setup.group, rank_, setup.vote.exchange(worker->address())),
        context_(config, setup.vote, !setup.job.spans_hosts()),
        messages_(context_, setup.group_info) {}

  Traits traits() const override {
    return {.remote_access = config_.has_rdma, .needs_drain = true};
  }

  Task transfer(const Step& step) override { return messages_.transfer(step); }

  // Peers that have finished the call may reset their connections, so errors mean nothing here.
  void poll_if_idle() override {
    if (context_.is_idle()) {
      context_.poll_ignoring_errors();
    }
  }

  bool has_own_sums() const override { return has_own_sums_; }

  // Not an allreduce, which may give each rank different bits.
  Task sum(Bytes blocks, Bytes own, bool is_double, bool gathers) override {
    const auto describe = [&](Bytes bytes) -> ucc_coll_buffer_info_t {
      return {bytes.data(), bytes.size() / (is_double ? sizeof(double) : sizeof(float)),
              is_double ? UCC_DT_FLOAT64 : UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST};
    };
    ucc_coll_args_t args{};
    args.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER;
    args.op = UCC_OP_SUM;
    args.src.info = describe(blocks);
    args.dst.info = describe(own);
    co_await context_.run(args);
    if (gathers) {
      args.coll_type = UCC_COLL_TYPE_ALLGATHER;
      std::swap(args.src.info, args.dst.info);
      co_await context_.run(args);
    }
  }

  Channel& channel() override { return channel_; }

  std::vector<std::string> transports() const override { return config_.transports; }

  std::string describe_state() const override {
    return " over " + clip(config_.devices, 200) + context_.log().quote();
  }

  void poll_ignoring_errors() override {
    context_.poll_ignoring_errors();
    channel_.worker().poll_ignoring_errors();
  }

  void release() override { context_.release(); }

 private:
  const ucc::Config& config_;
  const int rank_;
  const bool has_own_sums_;
  ucc::WorkerChannel channel_;
  ucc::Context context_;
  ucc::Messages messages_;
};

// Ranks with different algorithm settings would hang or corrupt data, perhaps only at some sizes.
void compare_algorithms(Vote& vote) {
  const std::string own = ucc::algorithm_settings();
  const std::vector<std::string> all = vote.exchange(own);
  std::map<std::string_view, int> counts;
  for (const std::string& one : all) {
    ++counts[one];
  }
  const auto most_common =
      std::ranges::max_element(all, {}, [&](const std::string& one) { return counts[one]; });
  if (own != *most_common) {
    throw EngineError(cat("its settings of UCC and UCX (", own.empty() ? "none" : own,
                          ") differ from the others' (",
                          most_common->empty() ? "none" : *most_common, ")"));
  }
}

const ucc::Config& prepare(ucc::Devices devices, const EngineSetup& setup) {
  compare_algorithms(setup.vote);
  const ucc::Config& config = ucc::config_for(devices, setup.job.interface());
  // UCC identifies a process by boot id and pid, which containers on one kernel may share. So
  // replace its host hash with one that includes the process namespace.
  static std::once_flag host_hash_set;
  std::call_once(host_hash_set, [&] {
    const Host& host = setup.job.member(setup.job.self()).host;
    if (std::uint64_t* hash = ucc::library().host_hash) {
      *hash = mix(host.id, host.process_namespace);
    }
  });
  return config;
}

// One warning for the whole job, since its hosts usually share the cause.
void warn_of_unused_ports(const ucc::Config& config, const EngineSetup& setup) {
  const auto reports = setup.vote.exchange(ucc::describe_unused_ports(config.transports));
  const auto ranks =
      filtered(indices(reports.size()), [&](int rank) { return !reports[rank].empty(); });
  if (!ranks.empty() && ranks[0] == setup.group_info.rank) {
    log(Level::Warning, cat("RDMA ports go unused on ", name_ranks(ranks), ". On ", host_name(),
                            ": ", reports[ranks[0]]));
  }
}

EngineResult make_on(ucc::Devices devices, const EngineSetup& setup) {
  const ucc::Config& config = prepare(devices, setup);
  if (devices == ucc::Devices::AllAndSharp &&
      dlopen("libucc_tl_sharp.so.1", RTLD_LAZY | RTLD_NOLOAD) == nullptr) {
    throw EngineError(ucc::library().ucc_path + " has no SHARP layer, as that of HPC-X has");
  }
  if (devices != ucc::Devices::ProbedTcp && setup.job.spans_hosts() && setup.job.is_starting()) {
    warn_of_unused_ports(config, setup);
  }
  const ucc::TcpTuning tuning(setup.job.interface());
  auto engine = std::make_unique<UccEngine>(config, setup, ucc::Worker::shared(config));
  setup.vote.agree();
  return {std::move(engine), {}};
}

}  // namespace

EngineResult make_ucc_engine(const EngineSetup& setup) { return make_on(ucc::Devices::All, setup); }

EngineResult make_ucc_engine_with_sharp(const EngineSetup& setup) {
  return setup.job.settings().sharp ? make_on(ucc::Devices::AllAndSharp, setup) : EngineResult();
}

EngineResult make_ucc_engine_over_tcp(const EngineSetup& setup) {
  const Interface& interface = setup.job.interface();
  const bool differs =
      device_list(ucc::Devices::All, interface) != device_list(ucc::Devices::ProbedTcp, interface);
  return setup.vote.any(differs) ? make_on(ucc::Devices::ProbedTcp, setup) : EngineResult();
}

std::shared_ptr<Transport> make_ucc_transport(const EngineSetup& setup, bool is_cuda) {
  const bool all_devices_failed = setup.job.cached_refusal("ucc", setup.members).has_value();
  const ucc::Config& config =
      prepare(all_devices_failed ? ucc::Devices::ProbedTcp : ucc::Devices::All, setup);
  const ucc::TcpTuning tuning(setup.job.interface());
  auto transport = std::make_shared<UccTransport>(
      config, setup.vote, is_cuda ? UCC_MEMORY_TYPE_CUDA : UCC_MEMORY_TYPE_HOST);
  setup.vote.agree();
  return transport;
}

void locate_ucc(std::vector<std::string> paths) { ucc::set_library_paths(std::move(paths)); }

std::map<std::string, std::string> describe_ucc() {
  const ucc::Library& library = ucc::library();
  Interface all;
  all.name = "all";
  const auto& transports = ucc::config_for(ucc::Devices::All, all).transports;
  return {{"ucc_version", library.ucc_get_version_string()},
          {"ucc_path", library.ucc_path},
          {"ucx_version", library.ucx_version},
          {"ucx_path", library.ucx_path},
          {"transports", join(transports, " ")},
          {"unused_rdma_ports", ucc::describe_unused_ports(transports)}};
}

}  // namespace ucc_safe
