#include "backends/mpi_backend.h"

#include <array>
#include <numeric>
#include <optional>

#include "algorithms/host/staged.h"
#include "transport/mpi/transport.h"
#include "transport/network_channel.h"

namespace hvd {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 20;

TreePlace flat_place(const MpiSet& set) {
  std::vector<size_t> hosts(set.ranks.size());
  std::iota(hosts.begin(), hosts.end(), 0);
  return TreePlace::of(hosts, set.self);
}

class MpiBackend final : public Backend {
 public:
  MpiBackend(const MpiLibrary& mpi, const MpiSet& set, const Kernels& kernels)
      : constants_(mpi.constants),
        mailbox_(std::make_unique<MpiMessenger>(mpi, set.job_comm, set.tag, set.ranks),
                 flat_place(set)),
        wire_(mpi, set.set_comm),
        staging_(wire_, set.ranks.size(), set.self),
        chunk_(wire_.allocate(kChunkBytes)),
        kernels_(kernels) {}

  // Peers that have finished an open round may have begun to send its data.
  ~MpiBackend() override {
    if (!mailbox_.idle()) wire_.abandon();
  }

  Mailbox& mailbox() override { return mailbox_; }

  Task run(const Job& job) override {
    if (job.kind == Kind::kBroadcast) return broadcast(job);
    if (const std::optional<MpiHandle> datatype = summable_as(job)) return sum(job, *datatype);
    return run_staged(staging_, kernels_, job);
  }

  void abandon() override { wire_.abandon(); }

  // An MPI launcher ends the whole job when a rank is killed, so nobody would read a mark.
  void record(Mark /*mark*/) override {}
  Mark recorded_by(size_t /*member*/) const override { return {}; }

 private:
  // MPI may sum only where it keeps our promises. It has no half precision, its minimum ignores
  // NaN, its integer sums overflow before an average, and some vendors saturate narrow integers.
  std::optional<MpiHandle> summable_as(const Job& job) const {
    const Reduction& reduction = job.reduction;
    const bool sums = reduction.op == ReduceOp::kSum;
    if (job.kind != Kind::kAllreduce || !job.absent.empty() || reduction.prescale != 1.0 ||
        (!sums && reduction.op != ReduceOp::kAverage)) {
      return std::nullopt;
    }
    if (reduction.dtype == DType::kFloat32) return constants_.float32;
    if (reduction.dtype == DType::kFloat64) return constants_.float64;
    if (!is_integer(reduction.dtype) || !sums || reduction.postscale != 1.0) return std::nullopt;
    if (size_of(reduction.dtype) == 4) return constants_.uint32;
    if (size_of(reduction.dtype) == 8) return constants_.uint64;
    return std::nullopt;
  }

  Task sum(const Job& job, MpiHandle datatype) {
    const DType dtype = job.reduction.dtype;
    const Range whole{.begin = 0, .end = job.data.size()};
    for (size_t index = 0; index < pieces_in(whole.size(), kChunkBytes); ++index) {
      const Range chunk = whole.piece(index, kChunkBytes);
      const size_t count = chunk.size() / size_of(dtype);
      job.data.read_input(chunk, chunk_);
      co_await wire_.sum(chunk_, count, datatype);
      if (is_integer(dtype) || kernels_.all_finite(dtype, chunk_, count)) {
        scale_into_output(job, chunk);
        continue;
      }
      // The sum may have overflowed where the result fits. MPI gives all members the same sum, so
      // all come here, and their inputs are still intact.
      Task redo = staged_reduce(staging_, job, even_shares(chunk, staging_.layout().members),
                                combine_with(kernels_, job.reduction), Results::kAllgather);
      co_await redo;
    }
  }

  void scale_into_output(const Job& job, Range chunk) const {
    job.data.for_each(
        chunk, [&](const Stream::Segment& segment, size_t inside, size_t offset, size_t bytes) {
          const std::array<const std::byte*, 1> total{chunk_ + offset};
          kernels_.reduce(job.reduction, total, segment.out + inside, nullptr,
                          bytes / size_of(job.reduction.dtype));
        });
  }

  Task broadcast(const Job& job) {
    const Range whole{.begin = 0, .end = job.data.size()};
    const bool is_root = staging_.layout().self == job.root;
    for (size_t index = 0; index < pieces_in(whole.size(), kChunkBytes); ++index) {
      const Range chunk = whole.piece(index, kChunkBytes);
      if (is_root) {
        job.data.read_input(chunk, chunk_);
        job.data.copy_through(chunk);
      }
      co_await wire_.broadcast({chunk_, chunk.size()}, job.root);
      if (!is_root) job.data.write_output(chunk, chunk_);
    }
  }

  const MpiConstants constants_;
  TreeMailbox mailbox_;
  MpiWire wire_;
  WireStaging staging_;
  std::byte* const chunk_;
  const Kernels& kernels_;
};

}  // namespace

std::unique_ptr<Backend> open_mpi_backend(const MpiLibrary& mpi, const MpiSet& set,
                                          const Kernels& kernels) {
  return std::make_unique<MpiBackend>(mpi, set, kernels);
}

}  // namespace hvd
