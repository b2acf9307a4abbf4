#include "engine/merged_message.h"

#include <algorithm>

namespace hvd {

void write_merged(const Summary& summary, size_t member, ByteView announcements, Bytes& out) {
  out.clear();
  Writer writer(out);
  summary.write(writer);
  if (announcements.empty()) return;
  writer.put(static_cast<uint32_t>(member));
  writer.put(static_cast<uint16_t>(announcements.size()));
  writer.append(announcements.data(), announcements.size());
}

void merge_messages(Bytes& into, ByteView other) {
  Reader first(into);
  Reader second(other);
  Summary merged;
  Summary summary;
  merged.read(first);
  summary.read(second);
  merged.merge(summary);
  Bytes both;
  Writer writer(both);
  merged.write(writer);
  for (const ByteView rest : {first.rest(), second.rest()}) writer.append(rest.data(), rest.size());
  into = std::move(both);
}

void read_merged(ByteView message, Summary& summary, std::span<ByteView> announcements) {
  Reader reader(message);
  summary.read(reader);
  std::ranges::fill(announcements, ByteView());
  while (!reader.rest().empty()) {
    const size_t member = reader.get<uint32_t>();
    require_sound(member < announcements.size());
    announcements[member] = reader.take(reader.get<uint16_t>());
  }
}

}  // namespace hvd
