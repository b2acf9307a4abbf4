#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace hvd {

// Starts a thread that leaves all signals to the program's own threads.
template <typename Body>
std::thread start_thread(const char* name, Body body) {
  struct SignalsBlocked {
    SignalsBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const inherited_by_the_thread;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace hvd
