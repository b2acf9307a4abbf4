#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

// A failed check fails the running test and returns false; it never throws, so any thread that the
// test joins may use it.
#define CHECK(...) \
  ::hvd::test::check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define CHECK_EQ(a, b) ::hvd::test::check_equal((a), (b), #a " == " #b, __FILE__, __LINE__)

#define TEST(name)                                                                        \
  static void test_##name();                                                              \
  [[maybe_unused]] static const bool added_##name = ::hvd::test::add(#name, test_##name); \
  static void test_##name()

namespace hvd::test {

bool add(const char* name, void (*body)()) noexcept;
bool check(bool holds, std::string_view what, const char* file, int line);

// The types that std::cmp_equal accepts.
template <class T>
concept Integer = std::is_integral_v<T> && !std::is_same_v<T, bool> && !std::is_same_v<T, char>;

template <class T>
std::string show(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return show(static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (Integer<T>) {
    return std::to_string(value);
  } else if constexpr (requires(std::ostream& stream) { stream << value; }) {
    std::ostringstream stream;
    stream.precision(17);
    stream << value;
    return stream.str();
  } else if constexpr (requires { value.begin() != value.end(); }) {
    std::string items;
    for (const auto& item : value) items += (items.empty() ? "" : ", ") + show(item);
    return "[" + items + "]";
  } else {
    return "?";
  }
}

template <class A, class B>
bool check_equal(const A& a, const B& b, const char* what, const char* file, int line) {
  if constexpr (Integer<A> && Integer<B>) {
    if (std::cmp_equal(a, b)) return true;
  } else {
    if (a == b) return true;
  }
  return check(false, std::string(what) + " (" + show(a) + " vs " + show(b) + ")", file, line);
}

}  // namespace hvd::test
