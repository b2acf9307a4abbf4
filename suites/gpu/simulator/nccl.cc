// A strict stand-in for libnccl.so.2. Calls that differ between ranks, and kernels that two ranks
// launch in different orders, end the process.

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <sstream>
#include <utility>

#include "nccl_kernels.h"

namespace {

using namespace sim;

std::string folder() { return variable("SIMULATED_NCCL_FOLDER"); }

int version() {
  const std::string given = variable("SIMULATED_NCCL_VERSION");
  return given.empty() ? NCCL_VERSION_CODE : std::stoi(given);
}

// As the real one does with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=COLL.
void log_call(const std::string& function) {
  std::string path = variable("NCCL_DEBUG_FILE");
  if (const size_t at = path.find("%p"); at != std::string::npos) {
    path.replace(at, 2, std::to_string(getpid()));
  }
  std::ofstream(path, std::ios::app) << "NCCL INFO " << function.substr(4) << ": opCount 0\n";
}

}  // namespace

struct ncclComm {
  std::shared_ptr<Link> link;
  std::vector<std::string> processes;  // by rank, once connected
  std::map<int, std::string> factors;
  int next_op = ncclNumOps;
  // A group that has ended. It is launched only after some polls, like one that has to connect.
  std::vector<Call> calls;
  CUcontext context = nullptr;
  cudaStream_t stream = nullptr;
  int polls_left = 0;

  bool in_progress() const { return processes.empty() || polls_left != 0; }
};

namespace {

thread_local int group_depth = 0;
thread_local ncclComm_t group_comm = nullptr;

// For each pair of processes, the communicators of the kernels that this one has launched. Whoever
// launches the nth first leaves a link to its communicator, and the other takes that away.
std::map<std::string, std::vector<std::string>> launches;
std::mutex launches_mutex;

// The nth kernel that two processes share must be of the same communicator in both.
void check_order(const ncclComm& comm) {
  const std::scoped_lock lock(launches_mutex);
  for (const int peer : peers_of(*comm.link, comm.calls)) {
    const auto [low, high] = std::minmax(comm.processes[peer], comm.processes[comm.link->rank]);
    const std::string pair = folder() + "/order." + low + "." + high + ".";
    const std::string path = pair + std::to_string(launches[pair].size());
    const std::string taken = path + ".taken";
    launches[pair].push_back(comm.link->prefix);
    while (symlink(comm.link->prefix.c_str(), path.c_str()) != 0 && errno == EEXIST) {
      if (rename(path.c_str(), taken.c_str()) != 0) continue;  // It has just been withdrawn.
      std::string other(4096, '\0');
      other.resize(readlink(taken.c_str(), other.data(), other.size()));
      unlink(taken.c_str());
      if (other == comm.link->prefix) break;
      sim::violation("two ranks launch kernels in different orders");
    }
  }
}

// An aborted kernel waits for nobody, so a peer that has not launched it need not.
void withdraw_launches(const ncclComm& comm) {
  const std::scoped_lock lock(launches_mutex);
  for (auto& [pair, own] : launches) {
    while (!own.empty() && own.back() == comm.link->prefix &&
           unlink((pair + std::to_string(own.size() - 1)).c_str()) == 0) {
      own.pop_back();
    }
  }
}

void launch(ncclComm& comm) {
  check_order(comm);
  cuCtxPushCurrent(comm.context);
  enqueue_timed(comm.stream,
                [link = comm.link, calls = std::exchange(comm.calls, {})](Nanoseconds start) {
                  if (is_timed()) return time_kernel(*link, calls, start);
                  run_kernel(*link, calls);
                  return start;
                });
  cuCtxPopCurrent(&comm.context);
}

ncclResult_t connect(ncclComm& comm) {
  std::vector<std::string> processes;
  std::set<std::string> devices;
  const bool may_share = version() >= 23000 && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  for (int rank = 0; rank < comm.link->size; ++rank) {
    std::string device;
    std::istringstream card(read_file(comm.link->prefix + ".card" + std::to_string(rank)));
    if (!(card >> processes.emplace_back() >> device)) return ncclInProgress;
    if (!devices.insert(device).second && !may_share) return ncclInvalidUsage;
  }
  comm.processes = processes;
  return ncclSuccess;
}

ncclResult_t add(const char* name, Call call, ncclComm_t comm, cudaStream_t stream) {
  if (comm->in_progress()) sim::violation("a call while the communicator is in progress");
  if (sim::device_of(stream) != comm->link->device) sim::violation("a stream of another device");
  if (call.peer < 0 || call.peer >= comm->link->size) return ncclInvalidArgument;
  if (call.op >= ncclNumOps) {
    call.factor = comm->factors.at(std::exchange(call.op, ncclSum));
    if (call.factor.size() != sim::size_of(call.type)) sim::violation("an op of another type");
  }
  if (group_comm != nullptr && group_comm != comm) sim::violation("two communicators in a group");
  if (comm->calls.size() == 2048) return ncclInvalidUsage;
  log_call(name);
  count("nccl calls");
  ncclGroupStart();
  group_comm = comm;
  comm->calls.push_back(call);
  comm->stream = stream;
  cuCtxGetCurrent(&comm->context);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* code) {
  *code = version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t error) {
  return error == ncclRemoteError ? "remote process exited or there was a network error"
                                  : "some other error";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  std::snprintf(id->internal, sizeof(id->internal), "%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const ncclConfig_t unset = config;
  if (given->size > sizeof(config) || given->magic != config.magic) return ncclInvalidArgument;
  std::memcpy(&config, given, given->size);
  if (config.blocking != 0) sim::violation("a blocking communicator, which can hang for ever");
  constexpr size_t kRest = offsetof(ncclConfig_t, cgaClusterSize);
  if (std::memcmp(reinterpret_cast<char*>(&config) + kRest,
                  reinterpret_cast<const char*>(&unset) + kRest, given->size - kRest) != 0) {
    sim::violation("a configuration with stray values");
  }
  const auto link = std::make_shared<Link>();
  link->prefix = folder() + "/" + id.internal;
  link->size = size;
  link->rank = rank;
  link->device = sim::current_device();
  const std::string card =
      std::to_string(getpid()) + " " + std::to_string(link->device) + "@" + variable("NCCL_HOSTID");
  write_file(link->prefix + ".card" + std::to_string(rank), card, nullptr, 0);
  *comm = new ncclComm;
  (*comm)->link = link;
  sim::count("communicators");
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (injected_error != 0) {
    *state = static_cast<ncclResult_t>(injected_error.load());
  } else if (comm->processes.empty()) {
    *state = connect(*comm);
  } else {
    if (comm->polls_left != 0 && --comm->polls_left == 0) launch(*comm);
    *state = comm->in_progress() ? ncclInProgress : ncclSuccess;
  }
  return ncclSuccess;
}

// hvdlib needs it: before 2.27, only a call like this one ends the thread's finished group.
ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  if (comm->in_progress()) sim::violation("a call while the communicator is in progress");
  *count = comm->link->size;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  withdraw_launches(*comm);
  comm->link->aborted = true;
  sim::wait_for_device();
  sim::count("communicators", -1);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  if (residence != ncclScalarHostImmediate || comm->in_progress()) return ncclInvalidArgument;
  *op = static_cast<ncclRedOp_t>(comm->next_op++);
  comm->factors[*op].assign(static_cast<char*>(scalar), sim::size_of(type));
  sim::count("ops");
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  sim::count("ops", -1);
  return comm->factors.erase(op) == 1 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth != 0 || group_comm == nullptr) return ncclSuccess;
  sim::count("groups");
  std::exchange(group_comm, nullptr)->polls_left = 2;
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, {Kind::kAllReduce, in, out, count, type, op}, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, {Kind::kReduce, in, out, count, type, op, root}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, {Kind::kReduceScatter, in, out, count, type, op}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, {Kind::kBroadcast, in, out, count, type, 0, root}, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, {Kind::kAllGather, in, out, count, type}, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(__func__, {Kind::kSend, in, nullptr, count, type, 0, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(__func__, {Kind::kRecv, nullptr, out, count, type, 0, peer}, comm, stream);
}

// For the stand-ins of other libraries, which lack the header.
ncclResult_t simNcclInitRank(ncclComm_t* comm, int size, const ncclUniqueId* id, int rank) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.size = offsetof(ncclConfig_t, cgaClusterSize);
  config.blocking = 0;
  return ncclCommInitRankConfig(comm, size, *id, rank, &config);
}

// For the tests.
void simNcclFail(int error) { injected_error = error; }
void simNcclHold(int held) { kernels_held = held != 0; }

}  // extern "C"
