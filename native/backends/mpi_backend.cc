#include "backends/mpi_backend.h"

#include <array>
#include <optional>

#include "algorithms/staged.h"
#include "algorithms/staged_reduce.h"
#include "transport/mpi_channel.h"

namespace hvd {
namespace {

class MpiBackend final : public Backend {
 public:
  MpiBackend(const MpiLibrary& mpi, const MpiSet& set, const Kernels& kernels)
      : mpi_(mpi),
        comm_(set.set_comm),
        mailbox_(mpi_, set.job_comm, set.tag, set.ranks, set.self),
        staging_(mpi_, set.set_comm, set.ranks.size(), set.self),
        kernels_(kernels) {}

  ~MpiBackend() override {
    // After an unfinished round or job, peers may have sent data that nobody will receive. MPI
    // would deliver it to the next communicator that gets this one's context, so that one is kept.
    if (!abandoned_ && mailbox_.idle() && !mpi_.finalized()) mpi_.comm_free(&comm_);
  }

  Mailbox& mailbox() override { return mailbox_; }

  Task run(const Job& job) override {
    if (job.kind == Kind::kBroadcast) return broadcast(job);
    if (const std::optional<MpiHandle> datatype = summable_as(job)) return sum(job, *datatype);
    return run_staged(staging_, kernels_, job);
  }

  void abandon() override { abandoned_ = true; }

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
    if (reduction.dtype == DType::kFloat32) return mpi_.constants.float32;
    if (reduction.dtype == DType::kFloat64) return mpi_.constants.float64;
    if (!is_integer(reduction.dtype) || !sums || reduction.postscale != 1.0) return std::nullopt;
    if (size_of(reduction.dtype) == 4) return mpi_.constants.uint32;
    if (size_of(reduction.dtype) == 8) return mpi_.constants.uint64;
    return std::nullopt;
  }

  Task sum(const Job& job, MpiHandle datatype) {
    const DType dtype = job.reduction.dtype;
    const Range whole{.begin = 0, .end = job.data.size()};
    for (size_t index = 0; index < pieces_in(whole.size(), MpiStaging::kChunkBytes); ++index) {
      const Range chunk = whole.piece(index, MpiStaging::kChunkBytes);
      const size_t count = chunk.size() / size_of(dtype);
      job.data.read_input(chunk, staging_.chunk());
      co_await staging_.sum_chunk(datatype, count);
      if (is_integer(dtype) || kernels_.all_finite(dtype, staging_.chunk(), count)) {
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
          const std::array<const std::byte*, 1> total{staging_.chunk() + offset};
          kernels_.reduce(job.reduction, total, segment.out + inside, nullptr,
                          bytes / size_of(job.reduction.dtype));
        });
  }

  Task broadcast(const Job& job) {
    const Range whole{.begin = 0, .end = job.data.size()};
    const bool is_root = staging_.layout().self == job.root;
    for (size_t index = 0; index < pieces_in(whole.size(), MpiStaging::kChunkBytes); ++index) {
      const Range chunk = whole.piece(index, MpiStaging::kChunkBytes);
      if (is_root) {
        job.data.read_input(chunk, staging_.chunk());
        job.data.copy_through(chunk);
      }
      co_await staging_.broadcast_chunk(job.root, chunk.size());
      if (!is_root) job.data.write_output(chunk, staging_.chunk());
    }
  }

  MpiLibrary mpi_;
  MpiHandle comm_;
  MpiMailbox mailbox_;
  MpiStaging staging_;
  const Kernels& kernels_;
  bool abandoned_ = false;
};

}  // namespace

std::unique_ptr<Backend> open_mpi_backend(const MpiLibrary& mpi, const MpiSet& set,
                                          const Kernels& kernels) {
  return std::make_unique<MpiBackend>(mpi, set, kernels);
}

}  // namespace hvd
