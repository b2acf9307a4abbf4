// Kernels exchange data through files in $SIMULATED_NCCL_FOLDER. As with the real library:
//
// - A kernel whose peer is gone waits until its communicator is aborted.
// - An aborted kernel stops waiting, but runs to its end. It writes garbage, and sends garbage with
//   which its peers' kernels end as if all were well.
// - A kernel that only sends may end before its peers have started. Delivery is then up to a thread
//   of the sender, so the data is lost if that aborts or ends.

#include "nccl_kernels.h"

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <optional>

namespace sim {
namespace {

constexpr char kGarbage = 0x5A;
// NCCL's buffer for a connection. The sender of more must wait for the receiver.
constexpr size_t kBufferBytes = 4 << 20;

// Returns the data.
std::string take(const std::string& path, const std::string& expected) {
  const std::string message = read_file(path);
  unlink(path.c_str());
  const std::string header = message.substr(0, message.find('\n') + 1);
  if (header != expected) violation("calls differ:\n" + header + expected);
  return message.substr(header.size());
}

class Kernel {
 public:
  explicit Kernel(Link& link) : link_(link) {}

  void run(const std::vector<Call>& calls) {
    wait_until([] { return !kernels_held && injected_error == 0; });
    for (const Call& call : calls) {
      if (call.kind == Kind::kSend) send(call, call.peer, call.bytes());
    }
    for (const Call& call : calls) {
      if (call.kind == Kind::kRecv) store(call, receive(call, call.peer));
      if (call.is_collective()) run_collective(call);
    }
    for (const auto& [path, bytes] : sent_) {
      if (bytes > kBufferBytes) wait_until([&] { return !exists(path); });
    }
    std::erase_if(link_.unread, [](const auto& file) {
      if (!exists(file.first)) return false;
      take(file.first, file.second);
      return true;
    });
    if (aborted_) {
      for (const Call& call : calls) store(call, std::nullopt);
      count("kernels aborted");
      for (const auto& [path, bytes] : sent_) write_file(path + ".garbage", "", nullptr, 0);
    }
    count("kernels ended");
  }

 private:
  // Nothing stands for garbage.
  using Data = std::optional<std::string>;

  template <typename Condition>
  bool wait_until(Condition condition) {
    aborted_ = !await(link_, condition);
    return !aborted_;
  }

  void send(const Call& call, int to, size_t bytes) {
    const std::string path = link_.next_file("send", link_.rank, to);
    const char* const data = resolve(call.in, bytes);
    if (!aborted_) write_file(path, call.header(), data, bytes);
    sent_.emplace_back(path, bytes);
  }

  Data receive(const Call& call, int from) {
    const std::string path = link_.next_file("receive", from, link_.rank);
    const bool is_one_way =
        call.kind == Kind::kRecv || call.kind == Kind::kBroadcast || call.kind == Kind::kReduce;
    const auto is_lost = [&] {
      return is_one_way &&
             (exists(link_.file_of("aborted", from)) || !is_alive(link_.processes[from]));
    };
    const auto is_garbage = [&] { return exists(path + ".garbage"); };
    if (!wait_until([&] { return is_garbage() || (exists(path) && !is_lost()); }) || is_garbage()) {
      return std::nullopt;
    }
    return take(path, call.header());
  }

  void store(const Call& call, const Data& data) {
    const size_t bytes = call.output_bytes(link_.rank, link_.size);
    const bool only_reads =
        call.kind == Kind::kBroadcast && call.peer == link_.rank && call.in == call.out;
    if (bytes == 0 || only_reads) return;
    char* const output = resolve(call.out, bytes);
    data ? std::memcpy(output, data->data(), bytes) : std::memset(output, kGarbage, bytes);
  }

  // Every member sends to every other, if only a header, so that calls which differ are noticed.
  void run_collective(const Call& call) {
    const auto carries_data = [&](int from, int to) {
      return call.kind == Kind::kBroadcast ? from == call.peer
                                           : call.kind != Kind::kReduce || to == call.peer;
    };
    for (int rank = 0; rank < link_.size; ++rank) {
      send(call, rank,
           carries_data(link_.rank, rank) ? call.input_bytes(link_.rank, link_.size) : 0);
    }
    std::vector<Data> messages;
    for (int rank = 0; rank < link_.size; ++rank) {
      if (carries_data(rank, link_.rank)) {
        messages.push_back(receive(call, rank));
      } else {
        link_.unread[link_.next_file("receive", rank, link_.rank)] = call.header();
      }
    }
    if (!messages.empty()) store(call, result_of(call, messages));
  }

  Data result_of(const Call& call, const std::vector<Data>& messages) const {
    if (!std::ranges::all_of(messages, &Data::has_value)) return std::nullopt;
    std::string result;
    if (call.kind == Kind::kBroadcast || call.kind == Kind::kAllGather) {
      for (const Data& message : messages) result += *message;
      return result;
    }
    const size_t offset = call.kind == Kind::kReduceScatter ? link_.rank * call.bytes() : 0;
    std::vector<const char*> inputs;
    for (const Data& message : messages) inputs.push_back(message->data() + offset);
    result.resize(call.bytes());
    reduce(call.type, call.op, call.factor, inputs, result.data(), call.count);
    return result;
  }

  Link& link_;
  std::vector<std::pair<std::string, size_t>> sent_;
  bool aborted_ = false;
};

}  // namespace

void write_file(const std::string& path, const std::string& head, const char* data, size_t bytes) {
  (std::ofstream(path + "~", std::ios::binary) << head).write(data, static_cast<long>(bytes));
  std::rename((path + "~").c_str(), path.c_str());
}

std::string read_file(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

bool is_alive(const std::string& process) {
  const std::string status = read_file("/proc/" + process + "/stat");
  const size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status[name_end + 2] != 'Z';
}

std::set<int> peers_of(const Link& link, const std::vector<Call>& calls) {
  std::set<int> peers;
  for (const Call& call : calls) {
    for (int rank = 0; rank < link.size; ++rank) {
      if (rank != link.rank && (call.is_collective() || rank == call.peer)) peers.insert(rank);
    }
  }
  return peers;
}

void run_kernel(Link& link, const std::vector<Call>& calls) {
  count("kernels started");
  Kernel(link).run(calls);
}

}  // namespace sim
