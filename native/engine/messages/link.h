#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "engine/messages/frame_stream.h"
#include "engine/operations/registry.h"

namespace hvd {

// The messages between this member and one other, both ways.
//
// A message starts with its description and up to kEagerBytes of its data. If there is more, or
// the send is synchronous, the sender awaits a reply, which usually comes while that part is still
// on its way. So a message that no receive has taken holds up no other, and needs little memory.
//
// The stream is read only while something is wanted from it. A message that comes early therefore
// stays in the transport, and is copied straight to its tensor later. Those in the way of a wanted
// one are buffered. To bound that, a sender with kMostUntaken outstanding sends no data unasked.
class Link {
 public:
  static constexpr size_t kEagerBytes = size_t{128} << 10;
  static constexpr size_t kMostUntaken = size_t{16} << 20;

  struct Incoming {
    uint64_t id = 0;
    uint64_t arrival = 0;  // orders the messages of all links
    int64_t tag = 0;
    TensorType type;
    CallSite site;
    bool owes_reply = false;
    Operation* receive = nullptr;
    std::shared_ptr<const Failure> refusal;
    size_t expected = 0;  // bytes that are to come, as things stand
    size_t received = 0;
    Bytes early;  // holds them without a receive, or after a refusal
  };
  // What the links of a process set share.
  struct Shared {
    Registry& registry;
    int own_rank;
    // Removes and returns the oldest posted receive that takes such a message, if there is one.
    std::function<Operation*(int source, int64_t tag)> claim_receive;
    uint64_t arrivals = 0;
    size_t receives_from_any = 0;
  };

  Link(Shared& shared, ByteStreams& streams, size_t member, int rank)
      : shared_(shared), stream_(streams, member), rank_(rank) {}

  void send(Operation& operation);
  // The oldest message with this tag that has begun to arrive, and that no receive has taken.
  const Incoming* find_untaken(int64_t tag) const;
  // Gives that message to the receive.
  void take_untaken(Operation& receive);
  // Returns whether anything happened.
  bool advance();

  // This member is leaving. Once the link is no longer `busy`, all has ended that the other could
  // end with what it had submitted by then.
  void drain();
  bool busy() const;
  // The other is leaving, so its probe must be read.
  void answer() { answering_ = true; }
  // The other has left, after it had flushed so many bytes if it could tell.
  void note_exit(std::optional<uint64_t> flushed) { exit_ = {flushed}; }
  // Whether it has, and all that it had sent has been read.
  bool is_exhausted() const { return exhausted_; }
  bool has_operations() const { return !sends_.empty() || taken_ != 0; }
  // Messages can still be taken after this. One that is incomplete keeps its place in the order,
  // and its receive fails with the next call.
  void fail(const std::shared_ptr<const Failure>& failure);
  // Whether it needs advancing even while no operation is outstanding.
  bool has_duties() const { return !exhausted_ && (exit_ || answering_ || !stream_.is_flushed()); }
  uint64_t bytes_flushed() const { return stream_.bytes_flushed(); }
  uint64_t bytes_moved() const { return stream_.bytes_flushed() + stream_.bytes_read(); }

  size_t receives = 0;  // that are posted for this link alone

 private:
  struct Outgoing {
    Operation* operation;
    size_t framed = 0;  // bytes of its data
    bool awaits_reply = false;
    std::shared_ptr<const Failure> refusal = nullptr;
  };
  struct Exit {
    std::optional<uint64_t> flushed;
  };

  bool write();
  bool begin_frame();
  void begin_data(FrameHeader header, Outgoing& message, size_t most, const auto&... details);
  void settle_send(uint64_t id);

  bool wants_input() const;
  bool read();
  void on_head(const FrameHeader& header);
  void on_start(const FrameHeader& header);
  void on_reply(uint64_t id, std::string refusal);
  void take(Incoming& message, Operation& receive);
  void settle(Incoming& message);
  void note_match(Operation& operation, int sender, int receiver, uint64_t id);

  Shared& shared_;
  FrameStream stream_;
  const int rank_;  // the other's

  std::map<uint64_t, Outgoing> sends_;  // by id
  uint64_t sends_submitted_ = 0;
  uint64_t sends_started_ = 0;
  size_t replies_awaited_ = 0;
  size_t uncredited_ = 0;          // the weight of the messages that may be untaken
  std::deque<uint64_t> accepted_;  // sends with data left
  std::deque<uint64_t> replies_;   // that are owed
  FrameHeader writing_;            // the latest frame
  CallSite sent_site_;
  bool is_blocked_ = false;

  std::map<uint64_t, Incoming> incoming_;      // by id
  size_t taken_ = 0;                           // of those
  Incoming* reading_ = nullptr;                // its data comes next
  std::multimap<int64_t, Incoming*> untaken_;  // by tag, oldest first
  size_t credit_owed_ = 0;
  size_t data_left_ = 0;
  CallSite received_site_;

  bool owes_probe_ = false;
  bool awaits_answer_ = false;
  bool owes_answer_ = false;
  bool answering_ = false;
  std::optional<Exit> exit_;
  bool exhausted_ = false;
  bool has_failed_ = false;
};

}  // namespace hvd
