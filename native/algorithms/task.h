#pragma once

#include <coroutine>
#include <exception>
#include <utility>

#include "transport/channel.h"

namespace hvd {

// Awaiting it lets the engine look up from a long task, to notice an abort or serve other sets.
class Pause final : public Pollable {
 public:
  bool arrived() override { return true; }
};

// For a task that a peer has left. The engine is about to hear why, and fails it with that reason.
class Never final : public Pollable {
 public:
  bool arrived() override { return false; }
};

template <typename Condition>
class Until final : public Pollable {
 public:
  explicit Until(Condition condition) : condition_(std::move(condition)) {}
  bool arrived() override { return condition_(); }

 private:
  Condition condition_;
};

// A resumable algorithm. It may `co_await` a Pollable or a named Task. It runs only inside
// advance(), one step at a time, so one thread can drive many. Destroying it abandons it.
class [[nodiscard]] Task {
 public:
  struct promise_type {
    Pollable* awaited = nullptr;
    Task* child = nullptr;
    std::exception_ptr error;

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() const noexcept { return {}; }
    std::suspend_always final_suspend() const noexcept { return {}; }
    void return_void() const {}
    void unhandled_exception() { error = std::current_exception(); }

    std::suspend_always await_transform(Pollable& pollable) {
      awaited = &pollable;
      return {};
    }
    std::suspend_always await_transform(Task& task) {
      child = &task;
      return {};
    }
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool done() const { return handle_.done(); }

  // Returns whether anything happened.
  bool advance() {
    promise_type& promise = handle_.promise();
    if (promise.child != nullptr) {
      const bool moved = promise.child->advance();
      if (!promise.child->done()) return moved;
    } else if (promise.awaited != nullptr && !promise.awaited->arrived()) {
      return promise.awaited->moved_lately();
    }
    promise.child = nullptr;
    promise.awaited = nullptr;
    handle_.resume();
    if (promise.error) std::rethrow_exception(promise.error);
    return true;
  }

  // As for the Pollable that it awaits.
  void watch(std::vector<pollfd>& sockets) const {
    const promise_type& promise = handle_.promise();
    if (promise.child != nullptr) promise.child->watch(sockets);
    if (promise.awaited != nullptr) promise.awaited->watch(sockets);
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace hvd
