#include "transport/cuda/nccl_comm.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "common/shared_library.h"

namespace hvd {
namespace {

// NCCL may see a broken connection before the watchdog sees the death behind it, and only the
// watchdog can name the rank.
constexpr auto kTimeToHearOfLoss = std::chrono::seconds(1);

SharedLibrary open_first(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    if (path.find('/') == std::string::npos && SharedLibrary::is_loaded(path)) {
      return SharedLibrary(path);
    }
  }
  std::string reasons;
  for (const std::string& path : paths) {
    try {
      return SharedLibrary(path);
    } catch (const std::runtime_error& error) {
      reasons += (reasons.empty() ? "" : "; ") + std::string(error.what());
    }
  }
  throw std::runtime_error(reasons);
}

void check_call(const nccl::Library& library, nccl::Result result, const char* call) {
  if (result == nccl::kSuccess || result == nccl::kInProgress) return;
  const std::string detail = library.last_error(nullptr);
  throw std::runtime_error(std::string(call) + " gave \"" + library.error_string(result) + "\"" +
                           (detail.empty() ? "" : ": " + detail));
}

}  // namespace

nccl::Library load_nccl(const std::vector<std::string>& paths) {
  const SharedLibrary shared = open_first(paths);
  nccl::Library library;
  shared.bind(library.get_version, "ncclGetVersion");
  library.get_version(&library.version);
  if (library.version < nccl::kOldestVersion) {
    throw std::runtime_error("its version, " + std::to_string(library.version) +
                             ", is older than 2.20");
  }
#define HVD_BIND(name, symbol, type) shared.bind(library.name, #symbol);
  HVD_NCCL_FUNCTIONS(HVD_BIND)
#undef HVD_BIND
  return library;
}

nccl::UniqueId new_unique_id(const nccl::Library& library, const Gpu& gpu) {
  const Gpu::Scope scope(gpu);
  nccl::UniqueId id{};
  check_call(library, library.get_unique_id(&id), "ncclGetUniqueId");
  return id;
}

NcclSharing sharing_from_environment(const nccl::Library& library) {
  // NOLINTBEGIN(concurrency-mt-unsafe): NCCL reads them in the same way.
  const char* const host = std::getenv("NCCL_HOSTID");
  const char* const enable = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  // NOLINTEND(concurrency-mt-unsafe)
  return {.host = host == nullptr ? 0 : std::hash<std::string_view>()(host) | 1U,
          .allowed = library.version >= nccl::kOldestThatSharesGpus && enable != nullptr &&
                     std::strtoll(enable, nullptr, 0) != 0};
}

Pollable& NcclComm::connect(const nccl::UniqueId& id) {
  const Gpu::Scope scope(gpu());
  nccl::Config config;
  accept(
      library_.comm_init(&comm_, static_cast<int>(members_), id, static_cast<int>(self_), &config),
      "ncclCommInitRankConfig");
  exists_.store(true);
  return *this;
}

void NcclComm::abort() const noexcept {
  if (comm_ == nullptr) return;
  const Gpu::Scope scope(gpu());
  library_.comm_abort(comm_);
}

void NcclComm::check(nccl::Result result, const char* call) const {
  check_call(library_, result, call);
}

void NcclComm::accept(nccl::Result result, const char* call) {
  latest_call_ = call;
  is_in_progress_ |= result == nccl::kInProgress;
  if (result == nccl::kSuccess || result == nccl::kInProgress) return;
  error_ = result;
  const bool may_be_a_loss = result == nccl::kRemoteError || result == nccl::kSystemError;
  report_at_ = may_be_a_loss ? Clock::now() + kTimeToHearOfLoss : Clock::now();
}

bool NcclComm::arrived() {
  if (error_ != nccl::kSuccess) {
    if (Clock::now() >= report_at_) check(error_, latest_call_);
    return false;
  }
  const Gpu::Scope scope(gpu());
  nccl::Result state = nccl::kSuccess;
  check(library_.async_error(comm_, &state), "ncclCommGetAsyncError");
  accept(state, latest_call_);
  if (state != nccl::kSuccess) return false;
  latest_call_ = "NCCL";
  // Older releases clear this thread's state only at the communicator's next call of another kind.
  if (int count = 0; std::exchange(is_in_progress_, false)) {
    check(library_.comm_count(comm_, &count), "ncclCommCount");
  }
  return true;
}

}  // namespace hvd
