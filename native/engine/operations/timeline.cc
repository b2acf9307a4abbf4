#include "engine/operations/timeline.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <cstdio>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd {
namespace {

// The wall clock, because it is the one that hosts share.
int64_t microseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

std::string escape(unsigned code) {
  std::array<char, 8> text{};
  std::snprintf(text.data(), text.size(), "\\u%04x", code & 0xFFFFU);
  return text.data();
}

std::string json_string(std::string_view text) {
  const auto at = [text](size_t index) { return unsigned{static_cast<uint8_t>(text[index])}; };
  std::string json = "\"";
  for (size_t i = 0; i < text.size(); ++i) {
    if (at(i) < 0x20 || text[i] == '"' || text[i] == '\\') {
      json += escape(at(i));
    } else if (at(i) == 0xED && i + 2 < text.size() && at(i + 1) >= 0xA0) {
      // A lone surrogate, which Python strings may hold and UTF-8 may not.
      json += escape(0xD000U | ((at(i + 1) & 0x3FU) << 6U) | (at(i + 2) & 0x3FU));
      i += 2;
    } else {
      json += text[i];
    }
  }
  return json + "\"";
}

std::string title(const Operation& operation) {
  return std::string(name_of(operation.signature.kind)) +
         (operation.name ? "." + *operation.name : "");
}

std::string running(const Operation& operation) {
  std::string text(name_of(operation.signature.kind));
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::toupper(c); });
  return text;
}

std::string negotiating(const Operation& operation) { return "NEGOTIATE_" + running(operation); }

}  // namespace

bool Timeline::write_to(Descriptor file, std::string prefix) {
  // A full disk must not end the training.
  std::shared_ptr<LineWriter> writer =
      file ? std::make_shared<LineWriter>(std::move(file), "hvdlib: the timeline ends here")
           : nullptr;
  {
    const std::scoped_lock lock(mutex_);
    enabled_.store(writer != nullptr);
    first_id_ = 0;
    prefix_ = std::move(prefix);
    writer_.swap(writer);
  }
  return !writer || writer->flush(std::chrono::seconds(5));
}

void Timeline::await_writer() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<LineWriter> writer = writer_;
  lock.unlock();
  if (writer) writer->flush(std::chrono::milliseconds(100));
}

void Timeline::write_submitted(const Operation& operation) {
  const int64_t now = microseconds();
  const std::string arguments = "\"call\":" + json_string(describe(operation.signature)) +
                                ",\"site\":" + json_string(text_of(operation.site));
  append(operation,
         event('b', now, operation, title(operation), arguments) +
             event('b', now, operation, negotiating(operation)),
         true);
}

void Timeline::write_matched(const Operation& operation, uint64_t ordinal) {
  const int64_t now = microseconds();
  const std::string match = prefixed(std::to_string(operation.set) + ":" + std::to_string(ordinal));
  append(operation,
         event('e', now, operation, negotiating(operation)) +
             event('b', now, operation, running(operation), "\"match\":" + json_string(match)));
}

void Timeline::write_finished(const Operation& operation) {
  const int64_t now = microseconds();
  const bool ran = operation.state.load() == Operation::State::kMatched;
  const std::string error =
      operation.failure ? "\"error\":" + json_string(operation.failure->message) : "";
  append(operation, event('e', now, operation, ran ? running(operation) : negotiating(operation)) +
                        event('e', now, operation, title(operation), error));
}

std::string Timeline::prefixed(const std::string& number) const {
  const std::scoped_lock lock(mutex_);
  return prefix_ + number;
}

std::string Timeline::event(char phase, int64_t now, const Operation& operation,
                            const std::string& name, const std::string& arguments) const {
  const std::string rank = std::to_string(rank_);
  return std::string(R"({"ph":")") + phase + R"(","cat":"hvdlib","name":)" + json_string(name) +
         R"(,"pid":)" + rank + R"(,"tid":)" + rank + R"(,"id2":{"local":")" +
         prefixed(std::to_string(operation.id)) + R"("},"ts":)" + std::to_string(now) +
         R"(,"args":{)" + arguments + "}},\n";
}

void Timeline::append(const Operation& operation, const std::string& lines, bool begins) {
  const std::scoped_lock lock(mutex_);
  if (begins && first_id_ == 0) first_id_ = operation.id;
  if (writer_ && first_id_ != 0 && operation.id >= first_id_) writer_->append(lines);
}

}  // namespace hvd
