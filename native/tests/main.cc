// Runs every test, or those whose name contains the first argument.

#include <atomic>
#include <cstdio>
#include <exception>
#include <string_view>
#include <vector>

#include "tests/check.h"

namespace hvd::test {
namespace {

struct Test {
  const char* name;
  void (*body)();
};

constexpr int kFailuresShown = 20;
std::atomic<int> failed_checks{0};  // of the running test

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

bool passes(const Test& test) {
  // The name comes first so that a crash or a hang shows whose it is.
  std::printf("%s ... ", test.name);
  std::fflush(stdout);
  failed_checks = 0;
  try {
    test.body();
  } catch (const std::exception& error) {
    std::printf("\n  uncaught exception: %s", error.what());
    ++failed_checks;
  }
  std::puts(failed_checks == 0 ? "ok" : "\nFAILED");
  return failed_checks == 0;
}

}  // namespace

bool add(const char* name, void (*body)()) noexcept {
  tests().push_back({name, body});
  return true;
}

bool check(bool holds, std::string_view what, const char* file, int line) {
  if (!holds && failed_checks++ < kFailuresShown) {
    std::printf("\n  %s:%d: %.*s", file, line, static_cast<int>(what.size()), what.data());
    std::fflush(stdout);
  }
  return holds;
}

}  // namespace hvd::test

int main(int argc, char** argv) {
  const std::string_view filter = argc > 1 ? argv[1] : "";
  int passed = 0;
  int failed = 0;
  for (const auto& test : hvd::test::tests()) {
    if (std::string_view(test.name).find(filter) == std::string_view::npos) continue;
    ++(hvd::test::passes(test) ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 && passed > 0 ? 0 : 1;
}
