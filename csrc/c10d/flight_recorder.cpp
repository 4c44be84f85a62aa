#include "c10d/flight_recorder.h"

#include <torch/csrc/jit/serialization/pickle.h>

#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "tensors/compat.h"

namespace ucc_safe {
namespace {

using c10::IValue;

IValue dict_of(std::initializer_list<std::pair<const char*, IValue>> items) {
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (const auto& [key, value] : items) {
    dict.insert(key, value);
  }
  return dict;
}

IValue list_of(const std::vector<IValue>& items) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const IValue& item : items) {
    list.push_back(item);
  }
  return list;
}

// The analyzer refuses the name of a backend that it does not know. It also checks the sizes of
// gathers and scatters, so uneven ones take the names that NCCL gives them.
std::string profiling_name(const Signature& call, const GroupInfo& group) {
  const int peer = index_of(group.ranks, call.rank);
  const std::string_view library =
      call.device == DeviceKind::Cpu && kTraceAnalyzerKnowsGloo ? "gloo:" : "nccl:";
  switch (call.kind) {
    case CallKind::Send: return cat(library, "send ", group.rank, "->", peer);
    case CallKind::Recv: return cat(library, "recv ", group.rank, "<-", peer);
    case CallKind::SparseAllReduce: return cat(library, "all_reduce");
    case CallKind::AllGather: return cat(library, call.layout ? "_broadcast_oop" : "all_gather");
    case CallKind::ReduceScatter:
      return cat(library, call.layout ? "_reduce_oop" : "reduce_scatter");
    default: return cat(library, call_name(call.kind));
  }
}

IValue entry_of(const CallLog::Entry& entry, const GroupInfo& group) {
  const Signature& call = entry.signature;
  const auto sizes = [&](CallKind has_all_parts) {
    const std::uint64_t parts = call.kind == has_all_parts && call.layout == 0 ? group.size() : 1;
    return list_of({list_of({static_cast<std::int64_t>(call.count * parts)})});
  };
  const auto dtype = c10::getStringToDtypeMap().find(std::string(call.dtype.view()));
  const IValue dtypes =
      list_of({dtype == c10::getStringToDtypeMap().end() ? "Byte" : c10::toString(dtype->second)});
  const bool is_p2p = is_message(call.kind);
  const auto number = static_cast<std::int64_t>(entry.number);
  return dict_of({
      {"record_id", static_cast<std::int64_t>(entry.ticket)},
      {"pg_id", static_cast<std::int64_t>(entry.group_id >> 1)},
      {"process_group", c10::ivalue::Tuple::create(hex(entry.group_id), group.name)},
      {"collective_seq_id", is_p2p ? 0 : number},
      {"p2p_seq_id", is_p2p ? number : 0},
      {"op_id", number},
      {"is_p2p", is_p2p},
      {"profiling_name", profiling_name(call, group)},
      {"input_sizes", sizes(CallKind::ReduceScatter)},
      {"output_sizes", sizes(CallKind::AllGather)},
      {"input_dtypes", dtypes},
      {"output_dtypes", dtypes},
      {"state", entry.finished ? "completed" : "scheduled"},
      {"retired", entry.finished},
      {"time_created_ns", entry.unix_ns},
      {"frames", list_of({})},
  });
}

}  // namespace

void dump_flight_record(const std::vector<std::shared_ptr<Group>>& groups) {
  const int length =
      c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 2000);
  if (length <= 0 || !c10d::getCvarBool({"TORCH_NCCL_DUMP_ON_TIMEOUT"}, true)) {
    return;
  }
  std::map<GroupId, GroupInfo> known;
  c10::impl::GenericDict config(c10::AnyType::get(), c10::AnyType::get());
  for (const auto& group : groups) {
    const GroupInfo& info = known[group->id()] = group->group_info();
    config.insert(hex(group->id()), dict_of({{"name", hex(group->id())},
                                             {"desc", info.name},
                                             {"ranks", "[" + c10::Join(", ", info.ranks) + "]"}}));
  }
  std::vector<IValue> entries;
  for (const CallLog::Entry& entry : CallLog::instance().last(length)) {
    const bool is_from_anyone = is_message(entry.signature.kind) && entry.signature.rank < 0;
    if (entry.group_id != 0 && known.contains(entry.group_id) && !is_from_anyone) {
      entries.push_back(entry_of(entry, known[entry.group_id]));
    }
  }
  const std::vector<char> bytes = torch::jit::pickle(dict_of({{"version", "2.10"},
                                                              {"comm_lib_version", ""},
                                                              {"pg_config", config},
                                                              {"pg_status", dict_of({})},
                                                              {"entries", list_of(entries)}}));
  c10d::DebugInfoWriter::getWriter(groups.back()->group_info().own_global_rank())
      .write({bytes.begin(), bytes.end()});
}

}  // namespace ucc_safe
