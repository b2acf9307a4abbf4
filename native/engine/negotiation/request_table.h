#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/operations/request.h"

namespace hvd {

// What ranks are compared on, and quoted with when they differ.
struct RequestInfo {
  Signature signature;
  std::string site;
  uint32_t rejected = 0;
  std::string rejected_site;

  bool operator==(const RequestInfo&) const = default;
  static void fields(auto& self, auto visit) {
    visit(self.signature, self.site, self.rejected, self.rejected_site);
  }
};

// From where a member has made an unnamed call.
struct Origin {
  std::shared_ptr<StackTable::Entry> entry;
  bool only_set = true;

  bool operator==(const Origin&) const = default;
};

// Why an operation cannot run without the members that have joined, if it cannot.
std::optional<Failure> find_join_error(const Signature& signature, const std::vector<bool>& absent,
                                       const std::vector<int>& ranks);

// The full requests for one operation, as they come in from the members.
class RequestTable {
 public:
  // `ranks` are the members' ranks in the job, and outlive the request table.
  explicit RequestTable(const std::vector<int>& ranks)
      : ranks_(ranks), missing_(ranks.size(), true) {}

  void add(size_t member, RequestInfo info, std::vector<int64_t> row_counts);
  void add_origin(size_t member, Origin origin);
  bool complete(const std::vector<bool>& joined) const;

  // Whether a rejected call has put some rank's unnamed operations out of step with the others'.
  // After that has happened once, `was_out_of_step` demands equal call sites.
  bool out_of_step(bool was_out_of_step) const;
  // Why the operation cannot run, if it cannot.
  std::optional<Failure> find_error(bool out_of_step) const;

  // A digest of which member called from which stack. If that was one for all, it is marked so.
  uint64_t close_origins();

  const Signature& signature() const { return groups_.front().info.signature; }
  // By member; empty if nobody is.
  std::vector<bool> absent() const;
  RowCounts take_row_counts() { return std::move(row_counts_); }

 private:
  struct Group {
    RequestInfo info;
    std::vector<int> ranks;  // sorted
  };

  struct Callers {
    Origin origin;
    std::vector<int> ranks;
  };

  std::string reason(bool out_of_step) const;
  std::string skipped_call() const;
  std::string unexpected_rows() const;

  const std::vector<int>& ranks_;
  std::vector<Group> groups_;
  std::vector<Callers> callers_;
  uint64_t origins_digest_ = 0;
  std::vector<bool> missing_;
  size_t received_ = 0;
  RowCounts row_counts_;
};

}  // namespace hvd
