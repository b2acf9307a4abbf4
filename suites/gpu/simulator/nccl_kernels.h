#pragma once

// The simulated NCCL's side on the device. A group of calls is one kernel.

#include <unistd.h>

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <sstream>

#include "arithmetic.h"

namespace sim {

enum class Kind { kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kSend, kRecv };

struct Call {
  Kind kind;
  const void* in;
  void* out;
  size_t count;
  ncclDataType_t type;
  int op = 0;
  int peer = 0;  // or root
  std::string factor = {};

  size_t bytes() const { return count * sim::size_of(type); }
  // What member `rank` of `size` reads and writes.
  size_t input_bytes(int rank, int size) const {
    if (kind == Kind::kRecv || (kind == Kind::kBroadcast && rank != peer)) return 0;
    return bytes() * (kind == Kind::kReduceScatter ? size : 1);
  }
  size_t output_bytes(int rank, int size) const {
    if (kind == Kind::kSend || (kind == Kind::kReduce && rank != peer)) return 0;
    return bytes() * (kind == Kind::kAllGather ? size : 1);
  }
  bool is_collective() const { return kind != Kind::kSend && kind != Kind::kRecv; }
  std::string header() const {
    std::ostringstream text;
    if (is_collective()) text << "call " << static_cast<int>(kind) << " root " << peer << " ";
    text << "count " << count << " type " << type << " op " << op << " factor";
    for (const char byte : factor) text << ' ' << static_cast<int>(byte);
    return text.str() + "\n";
  }
};

// The part of a communicator that its kernels use.
struct Link {
  std::string prefix;  // of its files
  int size = 0;
  int rank = 0;
  int device = 0;
  std::vector<std::string> processes;  // by rank, once connected
  std::atomic<bool> aborted{false};
  // These are the stream's.
  std::map<std::string, long> sequence;
  std::map<std::string, std::string> unread;  // the headers that these files must have
  std::shared_ptr<void> arrivals;

  std::string file_of(const char* use, int member) const {
    return prefix + "." + use + std::to_string(member);
  }
  std::string next_file(const char* use, int from, int to) {
    const std::string pair = std::to_string(from) + "-" + std::to_string(to);
    return prefix + "." + pair + "." + std::to_string(sequence[use + pair]++);
  }
};

// For the tests. Both make kernels wait before they move any data.
inline std::atomic<int> injected_error{0};
inline std::atomic<bool> kernels_held{false};

// False if the communicator has been aborted.
template <typename Condition>
bool await(const Link& link, Condition condition) {
  while (!link.aborted) {
    if (condition()) return true;
    usleep(100);
  }
  return false;
}

inline bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }
void write_file(const std::string& path, const std::string& head, const char* data, size_t bytes);
std::string read_file(const std::string& path);
bool is_alive(const std::string& process);

// The other members that take part.
std::set<int> peers_of(const Link& link, const std::vector<Call>& calls);
void launch_in_order(const std::shared_ptr<Link>& link, std::vector<Call> calls, CUstream stream);
void run_kernel(Link& link, const std::vector<Call>& calls);
// Returns its end.
Nanoseconds time_kernel(Link& link, const std::vector<Call>& calls, Nanoseconds start);

}  // namespace sim
