#include "backends/mpi_backend.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include "algorithms/host/staged.h"
#include "backends/routed_streams.h"
#include "transport/mpi/streams.h"
#include "transport/mpi/transport.h"
#include "transport/network_channel.h"

namespace hvd {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr size_t kLongPieceBytes = size_t{128} << 10;

TreeNeighbours flat_neighbours(const MpiSet& set) {
  std::vector<size_t> hosts(set.ranks.size());
  std::iota(hosts.begin(), hosts.end(), 0);
  return TreeNeighbours::of(hosts, set.self);
}

class MpiBackend final : public Backend {
 public:
  MpiBackend(const MpiLibrary& mpi, const MpiSet& set, const Kernels& kernels)
      : constants_(mpi.constants),
        control_(std::make_unique<MpiControlTransport>(mpi, set.job_comm, set.tag, set.ranks),
                 flat_neighbours(set)),
        streams_(std::make_unique<MpiStreams>(mpi, set.job_comm, set.message_tag(), set.ranks),
                 nullptr, {set.self}, kernels),
        transport_(mpi, set.set_comm),
        channel_(transport_, set.ranks.size(), set.self),
        chunk_(transport_.allocate(kChunkBytes)),
        kernels_(kernels) {}

  // Peers that have finished an open round may have begun to send its data.
  ~MpiBackend() override {
    if (!control_.idle()) transport_.abandon();
  }

  ControlChannel& control() override { return control_; }
  ByteStreams& streams() override { return streams_; }

  Task run(const Collective& collective) override {
    if (collective.kind == Kind::kBroadcast) return broadcast(collective);
    const std::optional<MpiHandle> datatype = summable_as(collective);
    if (datatype && has_short_pieces(collective)) return sum(collective, *datatype);
    return run_staged(channel_, kernels_, collective);
  }

  void abandon() override { transport_.abandon(); }

  // An MPI launcher ends the whole job when a rank is killed, so nobody would read its progress.
  void record(Progress /*progress*/) override {}
  Progress recorded_by(size_t /*member*/) const override { return {}; }

 private:
  // The staged algorithm sends a piece to every member in each step, but copies less than `sum`.
  bool has_short_pieces(const Collective& collective) const {
    const DataChannel::Layout& layout = channel_.layout();
    return std::min(layout.peer_bytes, collective.data.size() / layout.members) < kLongPieceBytes;
  }

  // MPI may sum only where it keeps our promises. It has no half precision, its minimum ignores
  // NaN, its integer sums overflow before an average, and some vendors saturate narrow integers.
  std::optional<MpiHandle> summable_as(const Collective& collective) const {
    const Reduction& reduction = collective.reduction;
    const bool sums = reduction.op == ReduceOp::kSum;
    if (collective.kind != Kind::kAllreduce || !collective.absent.empty() ||
        reduction.prescale != 1.0 || (!sums && reduction.op != ReduceOp::kAverage)) {
      return std::nullopt;
    }
    if (reduction.dtype == DType::kFloat32) return constants_.float32;
    if (reduction.dtype == DType::kFloat64) return constants_.float64;
    if (!is_integer(reduction.dtype) || !sums || reduction.postscale != 1.0) return std::nullopt;
    if (size_of(reduction.dtype) == 4) return constants_.uint32;
    if (size_of(reduction.dtype) == 8) return constants_.uint64;
    return std::nullopt;
  }

  Task sum(const Collective& collective, MpiHandle datatype) {
    const DType dtype = collective.reduction.dtype;
    const Range whole{.begin = 0, .end = collective.data.size()};
    for (size_t index = 0; index < pieces_in(whole.size(), kChunkBytes); ++index) {
      const Range chunk = whole.piece(index, kChunkBytes);
      const size_t count = chunk.size() / size_of(dtype);
      collective.data.read_input(chunk, chunk_);
      co_await transport_.sum(chunk_, count, datatype);
      if (is_integer(dtype) || kernels_.all_finite(dtype, chunk_, count)) {
        scale_into_output(collective, chunk);
        continue;
      }
      // The sum may have overflowed where the result fits. MPI gives all members the same sum, so
      // all come here, and their inputs are still intact.
      Task redo = staged_reduce(channel_, collective, even_shares(chunk, channel_.layout().members),
                                Combine(kernels_, collective.reduction), Results::kAllgather);
      co_await redo;
    }
  }

  void scale_into_output(const Collective& collective, Range chunk) const {
    collective.data.for_each(chunk, [&](const SegmentList::Segment& segment, size_t inside,
                                        size_t offset, size_t bytes) {
      const std::array<const std::byte*, 1> total{chunk_ + offset};
      kernels_.reduce(collective.reduction, total, segment.out + inside, nullptr,
                      bytes / size_of(collective.reduction.dtype));
    });
  }

  Task broadcast(const Collective& collective) {
    const Range whole{.begin = 0, .end = collective.data.size()};
    const bool is_root = channel_.layout().self == collective.root;
    for (size_t index = 0; index < pieces_in(whole.size(), kChunkBytes); ++index) {
      const Range chunk = whole.piece(index, kChunkBytes);
      if (is_root) {
        collective.data.read_input(chunk, chunk_);
        collective.data.copy_through(chunk);
      }
      co_await transport_.broadcast({chunk_, chunk.size()}, collective.root);
      if (!is_root) collective.data.write_output(chunk, chunk_);
    }
  }

  const MpiConstants constants_;
  TreeControlChannel control_;
  RoutedStreams streams_;
  MpiDataTransport transport_;
  NetworkDataChannel channel_;
  std::byte* const chunk_;
  const Kernels& kernels_;
};

}  // namespace

std::unique_ptr<Backend> open_mpi_backend(const MpiLibrary& mpi, const MpiSet& set,
                                          const Kernels& kernels) {
  return std::make_unique<MpiBackend>(mpi, set, kernels);
}

}  // namespace hvd
