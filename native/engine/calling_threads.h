#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <vector>

namespace hvd {

// The living threads that have ever submitted an operation. Once the program's main thread has
// ended, they are the ones that may go on communicating. It takes no lock, so a fork is safe.
class Callers {
 public:
  static void add_this_thread() { thread_local const Entry entry; }

  // As the kernel numbers them.
  static std::vector<long> thread_ids() {
    std::vector<long> ids;
    for (const std::atomic<long>& slot : slots_) {
      if (const long id = slot.load(); id != 0) ids.push_back(id);
    }
    return ids;
  }

 private:
  class Entry {
   public:
    Entry() {
      const long id = syscall(SYS_gettid);
      for (std::atomic<long>& slot : slots_) {
        if (long free = 0; !slot.compare_exchange_strong(free, id)) continue;
        slot_ = &slot;
        break;
      }
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() {
      if (slot_ != nullptr) slot_->store(0);
    }

   private:
    std::atomic<long>* slot_ = nullptr;
  };

  inline static std::array<std::atomic<long>, 1024> slots_{};
};

}  // namespace hvd
