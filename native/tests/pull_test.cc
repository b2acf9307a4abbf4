// The pull path, stepped by hand. With no engine, no word of a departure can arrive in time to hide
// what a member read.

#include <sys/mman.h>
#include <unistd.h>

#include <deque>

#include "backends/shm_backend.h"
#include "tests/check.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

constexpr size_t kMembers = 3;
constexpr size_t kLength = 5000;

// Starts an allreduce in place.
struct Member {
  Member(const Descriptor& memfd, size_t rank, std::vector<pid_t> pids) : values(kLength) {
    ShmTuning tuning{};
    tuning.chunk_bytes = 4096;
    tuning.pull_threshold = 1;
    ShmHost host(Descriptor::duplicate(memfd.get()), rank, std::move(pids), tuning,
                 *usable_kernels().front());
    backend = host.open(first_ranks(kMembers));
    for (size_t index = 0; index < kLength; ++index) values[index] = index << rank;
    auto* const bytes = reinterpret_cast<std::byte*>(values.data());
    job.reduction.dtype = DType::kUInt64;
    job.data.append(bytes, bytes, kLength * sizeof(uint64_t));
    task.emplace(backend->run(job));
  }

  bool done() const { return task && task->done(); }
  bool advance() { return task && !task->done() && task->advance(); }
  bool holds_the_sum() const {
    for (size_t index = 0; index < kLength; ++index) {
      if (values[index] != 7 * index) return false;
    }
    return true;
  }

  std::vector<uint64_t> values;
  std::unique_ptr<Backend> backend;
  Job job;
  std::optional<Task> task;
};

// Member 0 knows member 1 by `pid`.
std::deque<Member> start_members(pid_t pid) {
  const Descriptor memfd(memfd_create("hvdlib-test", 0));
  std::deque<Member> members;
  for (size_t rank = 0; rank < kMembers; ++rank) {
    members.emplace_back(memfd, rank, std::vector{getpid(), rank == 0 ? pid : getpid(), getpid()});
  }
  return members;
}

void advance_until_nothing_moves(std::deque<Member>& members) {
  while (std::ranges::any_of(members, &Member::advance)) {
  }
}

TEST(pull_never_accepts_memory_that_its_owner_has_taken_back) {
  for (size_t turns = 0; CHECK(turns < 100); ++turns) {
    std::deque<Member> members = start_members(getpid());
    for (size_t turn = 0; turn < turns; ++turn) members[turn % kMembers].advance();
    Member& owner = members.front();
    const bool had_finished = owner.done();
    owner.backend->abandon();
    owner.task.reset();
    std::ranges::fill(owner.values, 1);
    advance_until_nothing_moves(members);
    for (const Member* const peer : {&members[1], &members[2]}) {
      if (had_finished) CHECK(peer->done());
      if (peer->done()) CHECK(peer->holds_the_sum());
    }
    if (had_finished) break;
  }
}

TEST(pull_falls_back_on_all_members_if_one_cannot_see_another) {
  std::deque<Member> members = start_members(0);
  advance_until_nothing_moves(members);
  for (const Member& member : members) CHECK(member.done() && member.holds_the_sum());
}

}  // namespace
}  // namespace hvd::test
