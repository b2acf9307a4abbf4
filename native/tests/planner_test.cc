#include "engine/negotiation/planner.h"

#include "tests/check.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

using Sizes = std::vector<std::vector<size_t>>;  // of the segments, by collective

constexpr size_t kRoomy = size_t{64} << 20;

// Member 1 of three. Planning never touches the tensors, so there are none.
struct Rig {
  explicit Rig(size_t threshold, bool has_joined = false)
      : fusion_threshold(threshold), joined(has_joined) {}

  Match match_for(Signature signature) {
    Match match;
    if (joined) {
      match.signature_if_joined = std::move(signature);
      return match;
    }
    Operation& operation = operations.emplace_back();
    operation.buffers.resize(signature.tensors.size());
    operation.signature = std::move(signature);
    match.request = &operation;
    return match;
  }

  void plan_matches(const std::vector<Match>& matches) {
    Planner planner(ranks, 1, fusion_threshold, collectives, false);
    for (const Match& match : matches) planner.add(match);
  }

  Sizes plan(const std::vector<Signature>& signatures) {
    std::vector<Match> matches;
    matches.reserve(signatures.size());
    for (const Signature& signature : signatures) matches.push_back(match_for(signature));
    plan_matches(matches);
    Sizes sizes;
    for (const PlannedCollective& planned : collectives) {
      sizes.emplace_back();
      for (const auto& segment : planned.collective.data.segments()) {
        sizes.back().push_back(segment.range.size());
      }
    }
    return sizes;
  }

  size_t fusion_threshold;
  bool joined;
  std::vector<int> ranks{2, 4, 6};
  std::deque<Operation> operations;
  CollectiveQueue collectives;
};

std::vector<size_t> ends(const std::vector<Range>& ranges) {
  std::vector<size_t> result;
  for (const Range& range : ranges) {
    CHECK_EQ(range.begin, result.empty() ? 0 : result.back());
    result.push_back(range.end);
  }
  return result;
}

Signature broadcast_from(int root) {
  Signature signature = signature_of(Kind::kBroadcast, {1});
  signature.root = root;
  return signature;
}

TEST(planner_fuses_up_to_the_threshold_and_no_further) {
  const std::vector<Signature> tensors{allreduce_of(4), allreduce_of(6), allreduce_of(1)};
  CHECK_EQ(Rig(44).plan(tensors), (Sizes{{16, 24, 4}}));
  CHECK_EQ(Rig(43).plan(tensors), (Sizes{{16, 24}, {4}}));
  CHECK_EQ(Rig(0).plan(tensors), (Sizes{{16}, {24}, {4}}));
}

TEST(planner_fuses_only_equal_reductions_but_reaches_past_others) {
  std::vector<Signature> others(4, allreduce_of(2));
  others[0].tensors.front().dtype = DType::kInt32;
  others[1].op = ReduceOp::kMax;
  others[2].prescale = 2;
  others[3].postscale = 2;
  others.push_back(signature_of(Kind::kBroadcast, {2}));
  others.back().root = 2;
  for (const Signature& other : others) {
    CHECK_EQ(Rig(kRoomy).plan({allreduce_of(1), other, allreduce_of(3), other}),
             (Sizes{{4, 12}, {8, 8}}));
  }
}

TEST(planner_fuses_a_large_gpu_operation_with_itself_alone) {
  constexpr size_t kLarge = size_t{8} << 20;
  Signature small = allreduce_of(1);
  small.on_gpu = true;
  Signature bucket = small;
  bucket.tensors.push_back({.dtype = DType::kFloat32, .shape = {kLarge / 4}});
  bucket.tensors.push_back(bucket.tensors.back());
  for (const bool has_joined : {false, true}) {
    CHECK_EQ(Rig(kLarge, has_joined).plan({small, small, bucket, bucket, small}),
             (Sizes{{4, 4}, {4, kLarge, kLarge}, {4, kLarge, kLarge}, {4}}));
  }
}

TEST(planner_fuses_broadcasts_by_root) {
  Rig rig(kRoomy);
  CHECK_EQ(rig.plan({broadcast_from(6), broadcast_from(2), broadcast_from(6)}),
           (Sizes{{4, 4}, {4}}));
  CHECK_EQ(rig.collectives.front().collective.root, 2);
  CHECK_EQ(rig.collectives.back().collective.root, 0);
}

TEST(planner_never_fuses_adasum_reducescatter_or_a_large_tensor) {
  Signature adasum = allreduce_of(1);
  adasum.op = ReduceOp::kAdasum;
  for (const Signature& alone : {adasum, signature_of(Kind::kReducescatter, {1})}) {
    CHECK_EQ(Rig(kRoomy).plan({alone, alone}), (Sizes{{4}, {4}}));
  }
  CHECK_EQ(Rig(kRoomy).plan({allreduce_of(1), allreduce_of(4 << 20), allreduce_of(2)}),
           (Sizes{{4, 8}, {16 << 20}}));
}

// Members differ in how many earlier collectives they still have queued.
TEST(planner_does_not_fuse_with_the_collectives_of_an_earlier_round) {
  Rig rig(kRoomy);
  rig.plan({allreduce_of(1)});
  CHECK_EQ(rig.plan({allreduce_of(2), allreduce_of(3)}), (Sizes{{4}, {8, 12}}));
}

TEST(planner_does_not_fuse_across_a_join) {
  Rig rig(kRoomy);
  std::vector<Match> matches{rig.match_for(allreduce_of(1)), rig.match_for(allreduce_of(1))};
  matches.back().absent = {true, false, false};
  rig.plan_matches(matches);
  CHECK_EQ(rig.collectives.size(), 2);
}

TEST(planner_plans_alike_on_a_member_that_has_joined) {
  const std::vector<Signature> tensors{allreduce_of(4), broadcast_from(2), allreduce_of(0),
                                       allreduce_of(9), broadcast_from(2)};
  Rig joined(40, true);
  CHECK_EQ(joined.plan(tensors), Rig(40).plan(tensors));
  for (const PlannedCollective& planned : joined.collectives) CHECK(planned.operations.empty());
}

TEST(planner_counts_a_group_once_for_each_tensor) {
  Signature group = allreduce_of(1);
  group.tensors.push_back({.dtype = DType::kInt64, .shape = {1}});
  group.tensors.push_back({.dtype = DType::kFloat32, .shape = {}});
  Rig rig(kRoomy);
  CHECK_EQ(rig.plan({group}), (Sizes{{4, 4}, {8}}));
  CHECK_EQ(rig.operations.front().collectives_left, 3);
  CHECK_EQ(rig.collectives.front().operations.size(), 2);
  CHECK_EQ(rig.collectives.back().operations.size(), 1);
}

TEST(planner_gives_the_spare_rows_of_a_reducescatter_to_the_first_members) {
  Rig rig(kRoomy);
  rig.plan({signature_of(Kind::kReducescatter, {5, 2})});
  CHECK_EQ(ends(rig.collectives.front().collective.outgoing), (std::vector<size_t>{16, 32, 40}));
}

TEST(planner_gathers_no_rows_from_a_member_that_has_joined) {
  Rig rig(kRoomy);
  Match match = rig.match_for(signature_of(Kind::kAllgather, {TensorType::kAnyRows, 2}));
  match.absent = {true, false, false};
  match.row_counts = std::make_shared<RowCounts>(RowCounts{{}, {1}, {3}});
  rig.plan_matches({match});
  CHECK_EQ(ends(rig.collectives.front().collective.incoming), (std::vector<size_t>{0, 8, 32}));
  CHECK_EQ(rig.operations.front().gathered.at(0).rows, (std::vector<int64_t>{0, 1, 3}));
}

TEST(planner_sizes_an_alltoall_by_the_longest_part_of_any_member) {
  Rig rig(kRoomy);
  Match match = rig.match_for(signature_of(Kind::kAlltoall, {TensorType::kAnyRows}));
  match.row_counts = std::make_shared<RowCounts>(RowCounts{{0, 1, 9}, {2, 3, 4}, {5, 0, 6}});
  rig.plan_matches({match});
  const Collective& collective = rig.collectives.front().collective;
  CHECK_EQ(ends(collective.outgoing), (std::vector<size_t>{8, 20, 36}));
  CHECK_EQ(ends(collective.incoming), (std::vector<size_t>{4, 16, 16}));
  CHECK_EQ(collective.longest, 36);
}

}  // namespace
}  // namespace hvd::test
