// With streams.cc and memory.cc, extends hvdtest's stand-in for libcuda.so.1, which has the devices
// and contexts. This part has the counters and the injected failures.

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "simulator.h"

extern "C" int hvdtest_context_references();

namespace {

// Never destroyed, as the streams' threads run until the process ends.
struct State {
  std::mutex mutex;
  std::map<std::string, long> counters;
  std::map<std::string, int> failures;
}& state = *new State;

thread_local int host_wait_depth = 0;

}  // namespace

namespace sim {

void violation(const std::string& what) {
  std::fprintf(stderr, "simulated GPU: %s\n", what.c_str());
  _exit(70);
}

void count(const std::string& counter, long change) {
  const std::scoped_lock lock(state.mutex);
  state.counters[counter] += change;
}

CUresult injected_failure(const char* call) {
  const std::scoped_lock lock(state.mutex);
  return static_cast<CUresult>(state.failures[call]);
}

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

CUcontext current_context() {
  CUcontext context = nullptr;
  if (cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == nullptr) {
    violation("a call without a current context");
  }
  return context;
}

int current_device() {
  CUdevice device = 0;
  if (cuCtxGetDevice(&device) != CUDA_SUCCESS) violation("a call without a current context");
  return device;
}

Nanoseconds now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool is_timed() {
  static const bool timed = variable("SIMULATED_TIMING") == "1";
  return timed;
}

HostWait::HostWait(bool counts) : counts_(host_wait_depth++ == 0 && counts), start_(now()) {
  if (counts_) count("host waits");
}

HostWait::~HostWait() {
  --host_wait_depth;
  if (counts_) count("host wait nanoseconds", now() - start_);
}

}  // namespace sim

// For the tests.
extern "C" {

long simCounter(const char* name) {
  if (std::strcmp(name, "contexts") == 0) return hvdtest_context_references();
  const std::scoped_lock lock(state.mutex);
  return state.counters[name];
}

void simFail(const char* call, int error) {
  const std::scoped_lock lock(state.mutex);
  state.failures[call] = error;
}

}  // extern "C"
