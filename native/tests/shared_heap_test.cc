#include "transport/shm/shared_heap.h"

#include <fstream>

#include "tests/cluster.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

constexpr size_t kUnit = 65536;  // a multiple of any page size

// Only the zero-copy path maps a heap that children do not inherit, which has the flag "dc".
bool a_peer_heap_is_mapped() {
  std::ifstream maps("/proc/self/smaps");
  bool is_heap = false;
  for (std::string line; std::getline(maps, line);) {
    is_heap |= mentions(line, "hvdlib-heap");
    if (!line.starts_with("VmFlags:")) continue;
    if (std::exchange(is_heap, false) && mentions(line, " dc ")) return true;
  }
  return false;
}

TEST(heap_locates_a_range_only_within_one_block) {
  SharedHeap heap;
  std::byte* const first = heap.allocate(kUnit);
  std::byte* const second = heap.allocate(kUnit);
  const std::byte elsewhere{};
  CHECK_EQ(must(heap.locate(second + 8, kUnit - 8)).offset, kUnit + 8);
  CHECK(!heap.locate(first + 8, kUnit));
  CHECK(!heap.locate(&elsewhere, 1));
  heap.release(first);
  CHECK(!heap.locate(first, 1));
  heap.release(second);
}

TEST(heap_joins_a_freed_block_with_the_gaps_on_both_sides) {
  SharedHeap heap;
  std::byte* const left = heap.allocate(kUnit);
  std::byte* const middle = heap.allocate(kUnit);
  std::byte* const right = heap.allocate(kUnit);
  for (std::byte* const block : {left, right, middle}) heap.release(block);
  std::byte* const whole = heap.allocate(3 * kUnit);
  CHECK_EQ(must(heap.locate(whole, 3 * kUnit)).offset, size_t{0});
  heap.release(whole);
}

TEST(heap_detaches_the_whole_pages_of_a_range_and_keeps_their_data) {
  const auto page = static_cast<size_t>(getpagesize());
  const size_t used = (6 * page) - 100;
  SharedHeap heap;
  PeerHeap peer(Descriptor::duplicate(heap.fd()));
  std::byte* const block = heap.allocate(used);
  // A slice, one that overlaps it, the same again, and one that reaches the block's end.
  for (const auto& [begin, end] : {std::pair(page - 8, (4 * page) + 8),
                                   {page, 3 * page},
                                   {page, 3 * page},
                                   {4 * page, used}}) {
    std::fill_n(block, used, std::byte{1});
    const SharedHeap::Location old = must(heap.locate(block + begin, end - begin));
    CHECK_EQ(old.head, begin % page == 0 ? size_t{0} : size_t{8});
    CHECK_EQ(old.tail, begin % page == 0 ? size_t{0} : size_t{8});
    heap.detach(block + begin, end - begin);
    const size_t inner = end - begin - old.head - old.tail;
    std::fill_n(peer.view(old.offset + old.head, inner), inner, std::byte{2});
    CHECK_EQ(std::count(block, block + used, std::byte{1}), static_cast<ptrdiff_t>(used));

    std::byte* const moved = block + begin + old.head;
    *peer.view(must(heap.locate(moved, inner)).offset, 1) = std::byte{3};
    CHECK(*moved == std::byte{3});
  }
  CHECK(!heap.locate(block, used));  // it no longer lies in one stretch of the file
  heap.release(block);
  std::byte* const next = heap.allocate(used);
  CHECK(std::all_of(next, next + used, [](std::byte byte) { return byte == std::byte{0}; }));
  heap.release(next);
}

TEST(heap_takes_the_smallest_gap_that_fits) {
  GapList gaps;
  gaps.add(0, 5);
  gaps.add(10, 3);
  gaps.add(20, 1);
  CHECK(gaps.take(2) == size_t{10});
  CHECK(!gaps.take(6));
  gaps.add(5, 7);
  CHECK(gaps.take(13) == size_t{0});
  CHECK(gaps.take(1) == size_t{20});
  CHECK(!gaps.take(1));
}

TEST(heap_can_be_read_by_a_peer_as_it_grows_and_after_a_block_is_freed) {
  SharedHeap heap;
  PeerHeap peer(Descriptor::duplicate(heap.fd()));
  std::byte* const small = heap.allocate(kUnit);
  small[3] = std::byte{1};
  CHECK_EQ(*peer.view(3, 1), std::byte{1});
  std::byte* const large = heap.allocate(9 * kUnit);
  large[8 * kUnit] = std::byte{2};
  CHECK_EQ(*peer.view(9 * kUnit, 1), std::byte{2});
  heap.release(large);
  CHECK_EQ(*peer.view(9 * kUnit, 1), std::byte{0});
  heap.release(small);
}

TEST(zero_copy_path_is_taken_only_when_every_member_uses_its_heap) {
  Cluster cluster({.size = 3, .memory = Memory::kMemfd});
  const SetKey outer = cluster.add_set({0, 2});
  CallSpec spec{.length = 5001, .in_heap_on = {0, 2}};
  in_parallel(3, [&](int rank) { CHECK_EQ(cluster.run(rank, spec), "right"); });
  CHECK(!a_peer_heap_is_mapped());
  spec.set = outer;
  in_parallel(2, [&](int index) { CHECK_EQ(cluster.run(2 * index, spec), "right"); });
  CHECK(a_peer_heap_is_mapped());
}

// A peer may see the round through, and start to write, while this rank has not.
TEST(zero_copy_takes_back_a_tensor_that_was_offered_in_an_open_round) {
  const CallSpec spec{.length = 4 * kUnit, .in_place = true, .in_heap_on = {0, 1}};
  for (const int earlier_calls : {0, 1}) {
    Cluster cluster({.size = 2, .memory = Memory::kMemfd, .background_thread = false});
    for (int call = 0; call < earlier_calls; ++call) {
      in_parallel(2, [&](int rank) { CHECK_EQ(cluster.run(rank, spec), "right"); });
    }
    Call& call = cluster.start(0, spec);
    std::byte* const tensor = call.operation()->buffers.front().out;
    const Bytes before(tensor, tensor + kUnit);
    const size_t offered_at = must(cluster.heap_of(0).locate(tensor, kUnit)).offset;
    CHECK(!cluster.poll(0, call));
    cluster[0].abort("gave up");
    CHECK(must(cluster.heap_of(0).locate(tensor, kUnit)).offset != offered_at);
    CHECK(std::ranges::equal(before, std::span(tensor, kUnit)));
  }
}

TEST(zero_copy_path_mixes_with_the_others_in_a_burst) {
  Cluster cluster({.size = 3, .memory = Memory::kMemfdWithCma});
  const std::vector<int> all = first_ranks(3);
  const std::vector<CallSpec> burst{
      {.length = 5001, .salt = 1, .in_heap_on = all},
      {.length = 7, .salt = 2, .in_heap_on = all},
      {.length = 4096, .salt = 3, .tensors = 2, .in_place = true, .in_heap_on = all},
      {.length = 5001, .salt = 4, .in_heap_on = {1}}};
  in_parallel(3, [&](int rank) {
    for (size_t count = 1; count <= burst.size(); ++count) {
      std::vector<Call*> calls(count);
      for (size_t index = 0; index < count; ++index)
        calls[index] = &cluster.start(rank, burst[index]);
      for (Call* const call : calls) CHECK_EQ(cluster.wait(rank, *call), "right");
    }
  });
}

}  // namespace
}  // namespace hvd::test
