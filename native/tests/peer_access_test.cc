// The paths that reach the peers' tensors where they lie, stepped by hand. With no engine, no word
// of a peer's exit can arrive in time to hide what a member read or wrote.

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <deque>

#include "backends/shm_backend.h"
#include "tests/check.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

constexpr size_t kMembers = 3;
constexpr size_t kLength = 5000;

enum class Path : uint8_t { kCma, kZeroCopy };

using HeapList = std::array<std::shared_ptr<SharedHeap>, kMembers>;

// Starts an allreduce in place.
struct Member {
  Member(Path path, const Descriptor& memfd, const HeapList& all, size_t rank,
         std::vector<pid_t> pids) {
    ShmTuning tuning{};
    tuning.sizes.chunk_bytes = 4096;
    tuning.cma_threshold = 1;
    Heaps heaps{.own = all.at(rank), .peers = {}};
    for (const auto& heap : all) {
      heaps.peers.push_back(std::make_shared<PeerHeap>(Descriptor::duplicate(heap->fd())));
    }
    ShmResources host(Descriptor::duplicate(memfd.get()), rank, std::move(pids), tuning,
                      *usable_kernels().front(), heaps);
    backend = host.open(host.reserve(kMembers, false), first_ranks(kMembers));

    // Each member's tensor lies at another offset in its heap.
    heap_ = all.at(rank);
    block_ = heap_->allocate((kLength + rank) * sizeof(uint64_t));
    values = {reinterpret_cast<uint64_t*>(block_) + rank, kLength};
    for (size_t index = 0; index < kLength; ++index) values[index] = index << rank;
    const std::span<std::byte> bytes = std::as_writable_bytes(values);
    collective.reduction.dtype = DType::kUInt64;
    collective.shared = path == Path::kZeroCopy;
    collective.data.append(bytes.data(), bytes.data(), bytes.size());
    task = std::make_unique<Task>(backend->run(collective));
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() { heap_->release(block_); }

  bool done() const { return task && task->done(); }
  bool advance() { return task && !task->done() && task->advance(); }
  bool holds_the_sum() const {
    for (size_t index = 0; index < kLength; ++index) {
      if (values[index] != 7 * index) return false;
    }
    return true;
  }

  std::span<uint64_t> values;
  std::unique_ptr<Backend> backend;
  Collective collective;
  std::unique_ptr<Task> task;

 private:
  std::shared_ptr<SharedHeap> heap_;
  std::byte* block_;
};

// Member 0 knows member 1 by `pid`.
std::deque<Member> start_members(Path path, pid_t pid) {
  HeapList heaps;
  for (auto& heap : heaps) heap = std::make_shared<SharedHeap>();
  const Descriptor memfd(memfd_create("hvdlib-test", 0));
  std::deque<Member> members;
  for (size_t rank = 0; rank < kMembers; ++rank) {
    members.emplace_back(path, memfd, heaps, rank,
                         std::vector{getpid(), rank == 0 ? pid : getpid(), getpid()});
  }
  return members;
}

void advance_until_nothing_moves(std::deque<Member>& members) {
  while (std::ranges::any_of(members, &Member::advance)) {
  }
}

void take_back_at_every_step(Path path) {
  for (size_t steps = 0; CHECK(steps < 100); ++steps) {
    std::deque<Member> members = start_members(path, getpid());
    for (size_t step = 0; step < steps; ++step) members[step % kMembers].advance();
    Member& owner = members.front();
    const bool had_finished = owner.done();
    owner.backend->abandon();
    owner.task.reset();
    std::ranges::fill(owner.values, 1);
    advance_until_nothing_moves(members);
    CHECK_EQ(std::ranges::count(owner.values, 1), static_cast<ptrdiff_t>(kLength));
    for (const Member* const peer : {&members[1], &members[2]}) {
      if (had_finished) CHECK(peer->done());
      if (peer->done()) CHECK(peer->holds_the_sum());
    }
    if (had_finished) break;
  }
}

TEST(cma_never_accepts_memory_that_its_owner_has_taken_back) {
  take_back_at_every_step(Path::kCma);
}

TEST(zero_copy_neither_accepts_nor_writes_memory_that_its_owner_has_taken_back) {
  take_back_at_every_step(Path::kZeroCopy);
}

TEST(cma_falls_back_on_all_members_if_one_cannot_see_another) {
  std::deque<Member> members = start_members(Path::kCma, 0);
  advance_until_nothing_moves(members);
  for (const Member& member : members) CHECK(member.done() && member.holds_the_sum());
}

}  // namespace
}  // namespace hvd::test
