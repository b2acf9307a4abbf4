// A strict stand-in for libnccl.so.2: the calls of the host. What NCCL forbids ends the process.

#include <sched.h>

#include <fstream>
#include <mutex>
#include <random>
#include <thread>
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

// Never deleted, so that a use after its abort is noticed.
struct ncclComm {
  std::shared_ptr<Link> link;
  std::map<int, std::string> factors;
  int next_op = ncclNumOps;
  // A group that has ended. It is launched only after some polls, like one that has to connect.
  std::vector<Call> calls;
  CUcontext context = nullptr;
  cudaStream_t stream = nullptr;
  int polls_left = 0;

  std::recursive_mutex entry;
  std::thread::id grouping;  // the thread whose open group has calls of this communicator
  // The thread that holds the state of the latest non-blocking call, before 2.27. Polling does not
  // clear that state, but the communicator's next call of another kind does, and so does its abort.
  std::atomic<std::thread::id> holder;

  bool in_progress() const { return link->processes.empty() || polls_left != 0; }
};

namespace {

thread_local int group_depth = 0;
thread_local ncclComm_t group_comm = nullptr;
thread_local ncclComm_t held_comm = nullptr;

void count_thread() {
  thread_local bool counted = false;
  if (!std::exchange(counted, true)) count("nccl threads");
}

ncclResult_t leave_in_progress(ncclComm_t comm) {
  if (version() < 22700) {
    held_comm = comm;
    comm->holder = std::this_thread::get_id();
  }
  return ncclInProgress;
}

bool holds_state() {
  return held_comm != nullptr && held_comm->holder == std::this_thread::get_id();
}

void check_free_for(ncclComm_t comm) {
  if (holds_state() && held_comm != comm) {
    violation("before 2.27, a thread must finish one communicator's call before another's");
  }
}

bool is_another_thread(std::thread::id thread) {
  return thread != std::thread::id() && thread != std::this_thread::get_id();
}

// For the length of a call.
[[nodiscard]] std::unique_lock<std::recursive_mutex> enter(ncclComm_t comm) {
  count_thread();
  if (comm->link->aborted) violation("a use of a communicator after its abort");
  std::unique_lock lock(comm->entry, std::try_to_lock);
  if (!lock || is_another_thread(comm->grouping)) violation("two threads in one communicator");
  return lock;
}

[[nodiscard]] std::unique_lock<std::recursive_mutex> enter_ready(ncclComm_t comm) {
  auto lock = enter(comm);
  if (comm->in_progress()) violation("a call while the communicator is in progress");
  check_free_for(comm);
  comm->holder = std::thread::id();
  return lock;
}

void launch(ncclComm& comm) {
  cuCtxPushCurrent(comm.context);
  launch_in_order(comm.link, std::exchange(comm.calls, {}), comm.stream);
  cuCtxPopCurrent(&comm.context);
}

// Input and output may overlap only in the way that NCCL calls in place.
void check_overlap(const Call& call, const Link& link) {
  const auto in = reinterpret_cast<uintptr_t>(call.in), out = reinterpret_cast<uintptr_t>(call.out);
  const size_t own_part = link.rank * call.bytes();
  const bool in_place = in + (call.kind == Kind::kReduceScatter ? own_part : 0) ==
                        out + (call.kind == Kind::kAllGather ? own_part : 0);
  const uintptr_t first_end = std::min(in + call.input_bytes(link.rank, link.size),
                                       out + call.output_bytes(link.rank, link.size));
  if (!in_place && std::max(in, out) < first_end) violation("buffers overlap, but not in place");
}

// One that has not begun to make the communicator cannot abort it.
bool has_left(const Link& link, int member) {
  std::string process;
  std::istringstream(read_file(link.file_of("card", member))) >> process;
  return process.empty() || exists(link.file_of("aborted", member)) || !is_alive(process);
}

ncclResult_t connect(ncclComm& comm) {
  std::vector<std::string> processes;
  std::set<std::string> devices;
  const bool may_share = version() >= 23000 && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  for (int rank = 0; rank < comm.link->size; ++rank) {
    std::string device;
    std::istringstream card(read_file(comm.link->file_of("card", rank)));
    if (!(card >> processes.emplace_back() >> device)) return ncclInProgress;
    if (!devices.insert(device).second && !may_share) return ncclInvalidUsage;
  }
  comm.link->processes = processes;
  return ncclSuccess;
}

ncclResult_t add(const char* name, Call call, ncclComm_t comm, cudaStream_t stream) {
  const auto entry = enter_ready(comm);
  if (device_of(stream) != comm->link->device) violation("a stream of another device");
  if (call.peer < 0 || call.peer >= comm->link->size) return ncclInvalidArgument;
  if (call.op >= ncclNumOps) {
    call.factor = comm->factors.at(std::exchange(call.op, ncclSum));
    if (call.factor.size() != size_of(call.type)) violation("an op of another type");
  }
  if (group_comm != nullptr && group_comm != comm) violation("two communicators in a group");
  if (comm->calls.size() == 2048) return ncclInvalidUsage;
  check_overlap(call, *comm->link);
  log_call(name);
  count("nccl calls");
  ncclGroupStart();
  group_comm = comm;
  comm->grouping = std::this_thread::get_id();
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

const char* ncclGetLastError(ncclComm_t) {
  count_thread();
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  count_thread();
  std::random_device random;
  std::snprintf(id->internal, sizeof(id->internal), "%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  count_thread();
  check_free_for(nullptr);
  if ((sched_getscheduler(0) & ~SCHED_RESET_ON_FORK) != SCHED_OTHER) {
    violation("NCCL's threads would inherit a scheduling policy that is not the ordinary one");
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const ncclConfig_t unset = config;
  if (given->size > sizeof(config) || given->magic != config.magic) return ncclInvalidArgument;
  std::memcpy(&config, given, given->size);
  if (config.blocking != 0) violation("a blocking communicator, which can hang for ever");
  constexpr size_t kRest = offsetof(ncclConfig_t, cgaClusterSize);
  if (std::memcmp(reinterpret_cast<char*>(&config) + kRest,
                  reinterpret_cast<const char*>(&unset) + kRest, given->size - kRest) != 0) {
    violation("a configuration with stray values");
  }
  const auto link = std::make_shared<Link>();
  link->prefix = folder() + "/" + id.internal;
  link->size = size;
  link->rank = rank;
  link->device = current_device();
  const std::string card =
      std::to_string(getpid()) + " " + std::to_string(link->device) + "@" + variable("NCCL_HOSTID");
  write_file(link->file_of("card", rank), card, nullptr, 0);
  *comm = new ncclComm;
  (*comm)->link = link;
  count("communicators");
  return leave_in_progress(*comm);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  const auto entry = enter_ready(comm);
  *size = comm->link->size;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto entry = enter(comm);
  if (is_another_thread(comm->holder)) {
    violation("before 2.27, only the thread that made a call may poll for it");
  }
  if (injected_error != 0) {
    *state = static_cast<ncclResult_t>(injected_error.load());
  } else if (comm->link->processes.empty()) {
    *state = connect(*comm);
  } else {
    if (comm->polls_left != 0 && --comm->polls_left == 0) launch(*comm);
    *state = comm->in_progress() ? ncclInProgress : ncclSuccess;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Link& link = *comm->link;
  if (link.aborted.exchange(true)) violation("a use of a communicator after its abort");
  comm->holder = std::thread::id();
  write_file(link.file_of("aborted", link.rank), "", nullptr, 0);
  for (int member = 0; member < link.size; ++member) {
    while (!has_left(link, member)) usleep(500);
  }
  wait_for_device();
  count("communicators", -1);
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  const auto entry = enter_ready(comm);
  if (residence != ncclScalarHostImmediate) return ncclInvalidArgument;
  *op = static_cast<ncclRedOp_t>(comm->next_op++);
  comm->factors[*op].assign(static_cast<char*>(scalar), size_of(type));
  count("ops");
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  const auto entry = enter(comm);
  count("ops", -1);
  return comm->factors.erase(op) == 1 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclGroupStart() {
  count_thread();
  if (holds_state() && held_comm->in_progress()) {
    violation("before 2.27, a thread cannot start a group while another is in progress");
  }
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  count_thread();
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth != 0 || group_comm == nullptr) return ncclSuccess;
  const ncclComm_t comm = std::exchange(group_comm, nullptr);
  const auto entry = enter(comm);
  count("groups");
  comm->grouping = std::thread::id();
  comm->polls_left = 2;
  return leave_in_progress(comm);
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
