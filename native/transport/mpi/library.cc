#include "transport/mpi/library.h"

#include <dlfcn.h>

#include <bit>
#include <stdexcept>

namespace hvd {

static_assert(sizeof(MpiHandle) == 8 && std::endian::native == std::endian::little);

MpiLibrary::MpiLibrary(const std::string& loaded_library, const MpiConstants& values)
    : constants(values) {
  // Never closed: the process keeps MPI loaded until it exits.
  void* const library = dlopen(loaded_library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) throw std::runtime_error(loaded_library + " is not loaded");
  const auto find = [&]<typename Function>(Function& function, const std::string& name) {
    void* symbol = dlsym(library, name.c_str());
    if (symbol == nullptr) symbol = dlsym(RTLD_DEFAULT, name.c_str());
    if (symbol == nullptr) throw std::runtime_error("this MPI lacks " + name + "; MPI 3 is needed");
    function = reinterpret_cast<Function>(symbol);
  };
  find(isend, "MPI_Isend");
  find(irecv, "MPI_Irecv");
  find(iprobe_, "MPI_Iprobe");
  find(test, "MPI_Test");
  find(cancel, "MPI_Cancel");
  find(iallreduce, "MPI_Iallreduce");
  find(ibcast, "MPI_Ibcast");
  find(comm_free, "MPI_Comm_free");
  find(finalized_, "MPI_Finalized");
  find(error_string_, "MPI_Error_string");
}

void MpiLibrary::check(int code, const char* call) const {
  if (code == 0) return;
  std::array<char, 4096> text{};
  int length = 0;
  error_string_(code, text.data(), &length);
  throw std::runtime_error(std::string(call) + " failed: " + text.data());
}

bool MpiLibrary::finalized() const {
  int flag = 0;
  finalized_(&flag);
  return flag != 0;
}

void MpiLibrary::require_running() const {
  if (finalized()) throw std::runtime_error("MPI was finalized before hvdlib.shutdown()");
}

bool MpiLibrary::has_message(int source, int tag, MpiHandle comm) const {
  require_running();
  int found = 0;
  Status status;
  check(iprobe_(source, tag, comm, &found, &status), "MPI_Iprobe");
  return found != 0;
}

bool MpiRequests::arrived() {
  mpi_.require_running();
  while (!requests_.empty()) {
    int done = 0;
    MpiLibrary::Status status;
    mpi_.check(mpi_.test(&requests_.back(), &done, &status), "MPI_Test");
    if (done == 0) return false;
    requests_.pop_back();
  }
  return true;
}

void MpiRequests::cancel() noexcept {
  if (mpi_.finalized()) return;
  std::erase_if(requests_, [this](MpiHandle request) {
    int done = 0;
    MpiLibrary::Status status;
    return mpi_.cancel(&request) == 0 && mpi_.test(&request, &done, &status) == 0 && done != 0;
  });
}

}  // namespace hvd
