#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <vector>

namespace hvd {

// The living threads that have ever submitted an operation. Once the program's main thread has
// ended, they are the ones that may go on communicating. It takes no lock, so a fork is safe.
class CallingThreads {
 public:
  static void add_this_thread() { thread_local const Entry entry; }

  // As the kernel numbers them.
  static std::vector<long> thread_ids() {
    std::vector<long> ids;
    for (const std::atomic<long>& id_cell : ids_) {
      if (const long id = id_cell.load(); id != 0) ids.push_back(id);
    }
    return ids;
  }

 private:
  class Entry {
   public:
    Entry() {
      const long id = syscall(SYS_gettid);
      for (std::atomic<long>& id_cell : ids_) {
        if (long free = 0; !id_cell.compare_exchange_strong(free, id)) continue;
        id_cell_ = &id_cell;
        break;
      }
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() {
      if (id_cell_ != nullptr) id_cell_->store(0);
    }

   private:
    std::atomic<long>* id_cell_ = nullptr;
  };

  inline static std::array<std::atomic<long>, 1024> ids_{};
};

}  // namespace hvd
