#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace hvd {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

// memcpy that allows null pointers with no bytes, and a range copied onto itself.
inline void copy_bytes(void* to, const void* from, size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

// std::equal compares these one at a time.
inline bool equal_bytes(ByteView one, ByteView other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Bytes that a Writer appends as they are, without a length.
struct Raw {
  ByteView bytes;
};

// Appends values in the host's byte order. Strings and lists are prefixed by a 32-bit length.
class Writer {
 public:
  explicit Writer(Bytes& out) : out_(out) {}

  template <typename T>
    requires std::is_trivially_copyable_v<T>
  void put(const T& value) {
    append(&value, sizeof value);
  }
  void put(const Raw& raw) { append(raw.bytes.data(), raw.bytes.size()); }
  void put(const std::string& text) {
    put(static_cast<uint32_t>(text.size()));
    append(text.data(), text.size());
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(static_cast<uint32_t>(items.size()));
    for (const T& item : items) put(item);
  }
  template <typename T>
    requires(!std::is_trivially_copyable_v<T>)
  void put(const T& record) {
    T::fields(record, [this](const auto&... field) { (this->put(field), ...); });
  }

  void append(const void* data, size_t bytes) {
    const size_t at = out_.size();
    out_.resize(at + bytes);
    copy_bytes(out_.data() + at, data, bytes);
  }

 private:
  Bytes& out_;
};

inline void require_valid(bool message_is_valid) {
  if (!message_is_valid) throw std::runtime_error("a peer sent an invalid control message");
}

// The inverse of Writer. Throws rather than read past the end.
class Reader {
 public:
  explicit Reader(ByteView in) : in_(in) {}

  template <typename T>
  T get() {
    T value{};
    read(value);
    return value;
  }

  template <typename T>
    requires std::is_trivially_copyable_v<T>
  void read(T& value) {
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
  }
  void read(bool& flag) { flag = get<uint8_t>() != 0; }
  void read(std::string& text) {
    const ByteView bytes = take(get<uint32_t>());
    text.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  template <typename T>
  void read(std::vector<T>& items) {
    items.clear();
    for (auto count = get<uint32_t>(); count > 0; --count) read(items.emplace_back());
  }
  template <typename T>
    requires(!std::is_trivially_copyable_v<T>)
  void read(T& record) {
    T::fields(record, [this](auto&... field) { (this->read(field), ...); });
  }

  ByteView take(size_t bytes) {
    if (bytes > in_.size()) throw std::runtime_error("a peer sent a truncated control message");
    const ByteView front = in_.first(bytes);
    in_ = in_.subspan(bytes);
    return front;
  }
  ByteView rest() const { return in_; }

 private:
  ByteView in_;
};

}  // namespace hvd
