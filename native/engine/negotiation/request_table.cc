#include "engine/negotiation/request_table.h"

#include <algorithm>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd {
namespace {

size_t first_differing_tensor(const Signature& a, const Signature& b) {
  return static_cast<size_t>(std::ranges::mismatch(a.tensors, b.tensors).in1 - a.tensors.begin());
}

std::string_view difference(const Signature& a, const Signature& b) {
  if (a.kind != b.kind) return "kind of collective";
  if (a.tensors.size() != b.tensors.size()) return "number of tensors";
  if (const size_t index = first_differing_tensor(a, b); index < a.tensors.size()) {
    return a.tensors[index].dtype != b.tensors[index].dtype ? "dtype" : "shape";
  }
  if (a.on_gpu != b.on_gpu) return "device, CPU or GPU";
  if (a.expected_counts != b.expected_counts) return "sizes of the parts";
  if (a.op != b.op) return "op";
  if (a.root != b.root) return "root rank";
  if (a.prescale != b.prescale || a.postscale != b.postscale) return "scale factors";
  return "call site, which HVDLIB_CHECK=strict compares";
}

}  // namespace

std::optional<Failure> find_join_error(const Signature& signature, const std::vector<bool>& absent,
                                       const std::vector<int>& ranks) {
  const Kind kind = runs_as(signature.kind);
  const bool needs_all = kind == Kind::kAlltoall || kind == Kind::kReducescatter;
  std::vector<int> needed;
  for (size_t member = 0; member < absent.size(); ++member) {
    const bool is_root = signature.kind == Kind::kBroadcast && ranks[member] == signature.root;
    if (absent[member] && (needs_all || is_root)) needed.push_back(ranks[member]);
  }
  if (needed.empty()) return std::nullopt;
  return Failure{.kind = FailureKind::kMismatch,
                 .message = "it needs " + describe_ranks(needed) + ", which called join()",
                 .ranks = needed};
}

void RequestTable::add(size_t member, RequestInfo info, std::vector<int64_t> row_counts) {
  require_valid(missing_[member]);
  missing_[member] = false;
  ++received_;
  if (info.signature.has_row_counts()) {
    row_counts_.resize(ranks_.size());
    row_counts_[member] = std::move(row_counts);
  }
  auto group = std::ranges::find(groups_, info, &Group::info);
  if (group == groups_.end()) group = groups_.insert(group, {.info = std::move(info), .ranks = {}});
  group->ranks.insert(std::ranges::upper_bound(group->ranks, ranks_[member]), ranks_[member]);
}

void RequestTable::add_origin(size_t member, Origin origin) {
  // A sum, because the members come in any order.
  const uint64_t mixed = (origin.entry->stack.digest + member + 1) * 0x9E3779B97F4A7C15U;
  origins_digest_ += (mixed ^ (mixed >> 32U)) * 0xD6E8FEB86659FD93U;
  auto callers = std::ranges::find(callers_, origin, &Callers::origin);
  if (callers == callers_.end()) {
    callers = callers_.insert(callers, {.origin = std::move(origin), .ranks = {}});
  }
  callers->ranks.insert(std::ranges::upper_bound(callers->ranks, ranks_[member]), ranks_[member]);
}

uint64_t RequestTable::close_origins() {
  const auto like_first = [this](const Callers& callers) {
    return callers.origin.entry == callers_.front().origin.entry;
  };
  if (!callers_.empty() && received_ == ranks_.size() &&
      std::ranges::all_of(callers_, like_first)) {
    callers_.front().origin.entry->common = true;
  }
  return origins_digest_;
}

bool RequestTable::complete(const std::vector<bool>& joined) const {
  if (received_ == ranks_.size()) return true;
  if (joined.empty()) return false;
  for (size_t member = 0; member < ranks_.size(); ++member) {
    if (missing_[member] && !joined[member]) return false;
  }
  return true;
}

std::vector<bool> RequestTable::absent() const {
  return received_ == ranks_.size() ? std::vector<bool>() : missing_;
}

// If a rank rejected a call that the others did not, either the call was an extra one or it was
// their counterpart. It was extra if all are now at one site, and it was not made there.
bool RequestTable::out_of_step(bool was_out_of_step) const {
  const RequestInfo& first = groups_.front().info;
  const auto any = [this](auto test) { return std::ranges::any_of(groups_, test, &Group::info); };
  const bool differ = any([&](const RequestInfo& c) {
    return c.rejected != first.rejected ||
           file_and_line(c.rejected_site) != file_and_line(first.rejected_site);
  });
  if (!differ && !was_out_of_step) return false;
  const std::string_view site = file_and_line(first.site);
  return any([&](const RequestInfo& c) {
    return file_and_line(c.site) != site ||
           (differ && c.rejected != 0 && file_and_line(c.rejected_site) == site);
  });
}

std::string RequestTable::reason(bool out_of_step) const {
  if (out_of_step) {
    return "the ranks' unnamed operations may be out of step, because a call was rejected on only "
           "some of them. Name the operations, or make the next call at one line on all ranks";
  }
  for (const Group& group : groups_) {
    if (group.info.signature != signature()) {
      return "ranks disagree on the " + std::string(difference(group.info.signature, signature()));
    }
  }
  const std::string misfit = unexpected_rows();
  return misfit.empty() ? skipped_call() : misfit;
}

std::string RequestTable::unexpected_rows() const {
  const size_t members = ranks_.size();
  if (signature().expected_counts == 0 || received_ != members) return "";
  for (size_t to = 0; to < members; ++to) {
    for (size_t from = 0; from < members; ++from) {
      const int64_t sent = row_counts_[from][signature().kind == Kind::kAllgather ? 0 : to];
      const int64_t expected = row_counts_[to][row_counts_[to].size() - members + from];
      if (sent == expected) continue;
      return "ranks disagree on the sizes of the parts: rank " + std::to_string(ranks_[from]) +
             " sends " + std::to_string(sent) + " elements to rank " + std::to_string(ranks_[to]) +
             ", which expects " + std::to_string(expected);
    }
  }
  return "";
}

// A rank in several sets may run a peer's line on another of them, as in an exchange with its left
// and right neighbours, unless it has been seen to run it on this one.
std::string RequestTable::skipped_call() const {
  for (const Callers& behind : callers_) {
    for (const Callers& ahead : callers_) {
      const StackTable::Entry& later = *ahead.origin.entry;
      if (behind.origin.entry == ahead.origin.entry || !(behind.origin.only_set || later.common)) {
        continue;
      }
      if (const auto proof = find_skipped_call(behind.origin.entry->stack, later.stack)) {
        return "the call sites show that " + describe_ranks(ahead.ranks) + " skipped the call at " +
               proof->behind->site + " and went on to " + proof->ahead->site + ", where " +
               describe_ranks(behind.ranks) +
               " would come later. Make the call on every rank, or give both calls one name if "
               "they are meant to pair up";
      }
    }
  }
  return "";
}

std::optional<Failure> RequestTable::find_error(bool out_of_step) const {
  Failure failure{.kind = FailureKind::kMismatch, .message = reason(out_of_step), .ranks = {}};
  if (failure.message.empty()) return find_join_error(signature(), absent(), ranks_);

  size_t focus = 0;
  std::vector<const Group*> in_rank_order;
  for (const Group& group : groups_) {
    in_rank_order.push_back(&group);
    if (group.info.signature.tensors != signature().tensors) {
      focus = first_differing_tensor(group.info.signature, signature());
    }
  }
  std::ranges::sort(in_rank_order, {}, [](const Group* group) { return group->ranks.front(); });
  for (const Group* const group : in_rank_order) {
    const RequestInfo& info = group->info;
    failure.message += "\n  " + describe_ranks(group->ranks) + ": " +
                       describe(info.signature, focus) + ", at " + info.site;
    if (info.rejected != 0) failure.message += ", after a rejected call at " + info.rejected_site;
  }
  failure.ranks = ranks_;
  return failure;
}

}  // namespace hvd
