#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bindings/python/memory_index.h"

namespace hvd {

class Session;

// The Python core's Layout: the address, the item size, the shape and the strides.
Layout read_layout(pybind11::handle value);

// When the submitting thread waits for an operation. Only `kLater` wakes the background thread.
enum class Wait : uint8_t {
  kNow,   // a blocking call
  kSoon,  // it gets a handle, and the thread is about to wait for this or another
  kLater,
};

// Keeps two operations from using one name, or memory that either writes. Needs the GIL.
//
// An operation holds both until the program has *seen* it end, so that a refusal does not depend on
// timing: through its own wait or poll, or because a later blocking call has returned. Such a call
// ends after all that its set's members submitted before it. Where the rounds cannot tell that, as
// for a call on another set, whoever next wants the name or memory waits for the operation instead.
//
// torch.distributed lets operations share memory, and runs them in order. With `in_order`, the
// later one so always waits, or its stream does, and none is refused.
class InFlight {
 public:
  // One operation's name and memory, from before it is submitted.
  class Reservation {
   public:
    explicit Reservation(InFlight& owner) : owner_(owner) {}
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() { owner_.drop(*this); }

    std::shared_ptr<Operation> operation;
    // write_back(handle) is the framework's part of an in-place operation, such as copying the
    // result to a tensor that the engine could not use as it lies. It runs before the reservation
    // ends.
    void (*write_back)(uint64_t) = nullptr;
    uint64_t handle = 0;
    std::optional<int64_t> output_rows;  // of the program's `out`, for the kinds that gather
    pybind11::object gpu_results;        // see GpuResults
    std::vector<Layout> also_writes;     // besides the operation's buffers

   private:
    friend class InFlight;

    InFlight& owner_;
    std::vector<MemoryIndex::Entry> entries_;
  };

  InFlight(Session& session, bool in_order) : session_(session), in_order_(in_order) {}

  // Throws std::invalid_argument if the operation may not start. `originals` is None, or gives by
  // index the layouts of the tensors that it writes through a copy.
  void submit(Reservation& reservation, pybind11::handle originals, Wait wait);
  // The same check for a tensor that is about to be copied.
  void check(pybind11::handle layout, bool writes);
  // After a wait for the operation has returned.
  void note_wait(Reservation& reservation, bool blocking);
  // After the program has seen the operation end.
  void end(Reservation& reservation);

 private:
  struct Waited {
    uint64_t id = 0;
    SetKey set = 0;
    uint64_t round = 0;
    // Whether it was sure to end after the earlier operations of these kinds.
    bool after_named = false;
    bool after_unnamed = false;
  };

  void reserve(Reservation& reservation, pybind11::handle originals, bool blocking);
  void make_room(const Layout& layout, bool writes, const Operation* requester, size_t tensor);
  std::optional<MemoryIndex::Access> find_conflict(const Layout& layout, bool writes,
                                                   const Operation* except) const;
  bool has_ended(Operation& operation);
  bool is_behind(const Operation* requester, const std::shared_ptr<Operation>& earlier);
  bool try_release(uint64_t id, const Operation* requester = nullptr);
  bool release(uint64_t id);
  void drop(Reservation& reservation);

  Session& session_;
  const bool in_order_;
  MemoryIndex index_;
  // A blocking call on one tensor that found nothing in flight. It is too quick to pay for the
  // index.
  const Operation* unlisted_ = nullptr;
  std::unordered_map<uint64_t, Reservation*> handles_;  // by id
  size_t gpu_handles_ = 0;
  Waited waited_;  // the latest operation whose wait has returned
};

}  // namespace hvd
