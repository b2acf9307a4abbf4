// Kernels exchange data through files in $SIMULATED_NCCL_FOLDER. As with the real library, a kernel
// whose peer is gone waits until its communicator is aborted.

#include "nccl_kernels.h"

#include <cstdio>
#include <fstream>

namespace sim {
namespace {

std::string send(Link& link, const Call& call, int to, size_t bytes) {
  const std::string path = link.next_file("send", link.rank, to);
  write_file(path, call.header(), resolve(call.in, bytes), bytes);
  return path;
}

std::string receive(Link& link, const Call& call, int from) {
  const std::string path = link.next_file("receive", from, link.rank);
  await(link, [&] { return exists(path); });
  const std::string message = read_file(path);
  unlink(path.c_str());
  const std::string header = message.substr(0, message.find('\n') + 1);
  if (header != call.header()) violation("calls differ:\n" + header + call.header());
  return message.substr(header.size());
}

void store(void* to, const std::string& data) {
  if (!data.empty()) std::memcpy(resolve(to, data.size()), data.data(), data.size());
}

void run_collective(Link& link, const Call& call) {
  size_t bytes = call.bytes() * (call.kind == Kind::kReduceScatter ? link.size : 1);
  if (call.kind == Kind::kBroadcast && link.rank != call.peer) bytes = 0;
  for (int rank = 0; rank < link.size; ++rank) send(link, call, rank, bytes);
  std::vector<std::string> messages;
  for (int rank = 0; rank < link.size; ++rank) messages.push_back(receive(link, call, rank));

  std::string result;
  if (call.kind == Kind::kBroadcast) {
    result = messages.at(call.peer);
  } else if (call.kind == Kind::kAllGather) {
    for (const std::string& message : messages) result += message;
  } else if (call.kind != Kind::kReduce || link.rank == call.peer) {
    const size_t offset = call.kind == Kind::kReduceScatter ? link.rank * call.bytes() : 0;
    std::vector<const char*> inputs;
    for (const std::string& message : messages) inputs.push_back(message.data() + offset);
    result.resize(call.bytes());
    reduce(call.type, call.op, call.factor, inputs, result.data(), call.count);
  }
  store(call.out, result);
}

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

std::set<int> peers_of(const Link& link, const std::vector<Call>& calls) {
  std::set<int> peers;
  for (const Call& call : calls) {
    for (int rank = 0; rank < link.size; ++rank) {
      if (rank != link.rank && (call.is_collective() || rank == call.peer)) peers.insert(rank);
    }
  }
  return peers;
}

void run_kernel(Link& link, const std::vector<Call>& calls) try {
  count("kernels started");
  await(link, [] { return !kernels_held && injected_error == 0; });
  std::vector<std::string> sent;
  for (const Call& call : calls) {
    if (call.kind == Kind::kSend) sent.push_back(send(link, call, call.peer, call.bytes()));
  }
  for (const Call& call : calls) {
    if (call.kind == Kind::kRecv) store(call.out, receive(link, call, call.peer));
    if (call.is_collective()) run_collective(link, call);
  }
  for (const std::string& path : sent) await(link, [&] { return !exists(path); });
} catch (const Aborted&) {
  count("kernels aborted");
}

}  // namespace sim
