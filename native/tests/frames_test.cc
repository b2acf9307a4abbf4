#include <limits>

#include "common/frame_queue.h"
#include "engine/negotiation/cache_bits.h"
#include "engine/negotiation/request_table.h"
#include "tests/check.h"
#include "tests/random.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

template <typename Body>
bool refuses(Body body) {
  try {
    body();
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

// A copy, so that AddressSanitizer sees a read past the cut.
Bytes cut(const Bytes& bytes, size_t length) {
  return {bytes.begin(), bytes.begin() + static_cast<ptrdiff_t>(length)};
}

template <typename T>
Bytes encoded(const T& value) {
  Bytes bytes;
  Writer(bytes).put(value);
  return bytes;
}

TEST(reader_refuses_a_record_cut_at_any_byte) {
  const RequestInfo info{.signature = signature_of(Kind::kBroadcast, {2, 0, 3}),
                         .site = std::string("a\0b.py:1", 8),
                         .rejected = 2,
                         .rejected_site = "c.py:2"};
  const Bytes bytes = encoded(info);
  CHECK(Reader(bytes).get<RequestInfo>() == info);
  for (size_t length = 0; length < bytes.size(); ++length) {
    CHECK(refuses([&] { Reader(cut(bytes, length)).get<RequestInfo>(); }));
  }
}

TEST(reader_refuses_cache_bits_cut_at_any_byte) {
  CacheBits cache_bits;
  cache_bits.named = {1, 2};
  cache_bits.unnamed = {3, 4, 5};
  Bytes bytes;
  cache_bits.write_over(bytes);
  for (size_t length = 0; length < bytes.size(); ++length) {
    const Bytes front = cut(bytes, length);
    Reader reader(front);
    CHECK(refuses([&] { cache_bits.read(reader); }));
  }
}

TEST(reader_does_not_allocate_for_a_length_that_the_input_cannot_hold) {
  const Bytes bytes = encoded(std::numeric_limits<uint32_t>::max());
  CHECK(refuses([&] { Reader(bytes).get<std::string>(); }));
  CHECK(refuses([&] { Reader(bytes).get<std::vector<RequestInfo>>(); }));
}

TEST(frame_queue_holds_back_a_frame_until_its_last_byte) {
  FrameQueue sender;
  FrameQueue receiver;
  sender.push_frame(std::string("text"), uint16_t{7});
  while (!sender.empty()) {
    CHECK(!receiver.pop_frame());
    receiver.push_bytes(sender.pop_bytes(1));
  }
  Reader reader(must(receiver.pop_frame()));
  CHECK_EQ(reader.get<std::string>(), "text");
  CHECK_EQ(reader.get<uint16_t>(), 7);
  CHECK(reader.rest().empty());
  CHECK(receiver.empty());
}

TEST(frame_queue_keeps_frames_whole_and_in_order_however_they_are_split) {
  constexpr size_t kFrames = 1000;
  const auto text = [](size_t index) {
    return std::string(index * 7 % 50, static_cast<char>(index));
  };
  Random random(1);
  FrameQueue sender;
  FrameQueue receiver;
  size_t sent = 0;
  size_t received = 0;
  const auto receive = [&] {
    const std::optional<ByteView> frame = receiver.pop_frame();
    return frame && CHECK_EQ(Reader(*frame).get<std::string>(), text(received++));
  };
  while (sent < kFrames || !sender.empty()) {
    if (sent < kFrames && random.one_in(2)) sender.push_frame(text(sent++));
    receiver.push_bytes(sender.pop_bytes(random.below(40)));
    if (random.one_in(2)) receive();
  }
  while (receive()) {
  }
  CHECK_EQ(received, kFrames);
}

TEST(frame_queue_refuses_an_oversized_frame_by_its_length_alone) {
  FrameQueue largest;
  largest.push_bytes(encoded(static_cast<uint32_t>(FrameQueue::kMaxFrameBytes)));
  CHECK(!largest.pop_frame());
  FrameQueue oversized;
  oversized.push_bytes(encoded(static_cast<uint32_t>(FrameQueue::kMaxFrameBytes + 1)));
  CHECK(refuses([&] { oversized.pop_frame(); }));
}

}  // namespace
}  // namespace hvd::test
