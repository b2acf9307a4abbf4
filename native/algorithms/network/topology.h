#pragma once

#include <algorithm>
#include <map>
#include <vector>

namespace hvd {

// Which members of a process set share memory. Hosts are numbered in order of first appearance.
struct Topology {
  // Members with equal labels are on one host.
  Topology(const std::vector<int>& labels, size_t member) : self(member) {
    std::map<int, size_t> numbers;
    for (const int label : labels) {
      const size_t number = numbers.try_emplace(label, numbers.size()).first->second;
      hosts.resize(numbers.size());
      position.push_back(hosts[number].size());
      hosts[number].push_back(host_of.size());
      host_of.push_back(number);
      largest_host = std::max(largest_host, hosts[number].size());
    }
  }

  size_t members() const { return host_of.size(); }
  size_t own_host() const { return host_of[self]; }
  const std::vector<size_t>& local() const { return hosts[own_host()]; }

  size_t self;
  std::vector<std::vector<size_t>> hosts;  // their members
  std::vector<size_t> host_of;             // by member
  std::vector<size_t> position;            // by member, among those of its host
  size_t largest_host = 0;
};

}  // namespace hvd
