// Each collective is one NCCL group, so fused tensors need no buffer. What NCCL offers only for
// equal sizes is made of sends and receives, or of one reduce for each member.

#include "algorithms/gpu/nccl_collectives.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>

namespace hvd {
namespace {

// Some versions refuse a group of more than 2048 calls.
constexpr size_t kCallsPerGroup = 1024;

struct Arithmetic {
  nccl::DataType type = nccl::kUint8;
  size_t element = 1;
  nccl::Op op = nccl::kSum;
  // If set, each input is multiplied by this value of `type` and then summed.
  std::optional<std::array<std::byte, 8>> factor = std::nullopt;
};

std::optional<nccl::DataType> type_of(DType dtype) {
  // By DType.
  constexpr std::array<std::optional<nccl::DataType>, 13> kTypes{
      nccl::kUint8,    nccl::kInt8,    nccl::kUint8,  std::nullopt,  std::nullopt,
      nccl::kInt32,    nccl::kUint32,  nccl::kInt64,  nccl::kUint64, nccl::kFloat16,
      nccl::kBfloat16, nccl::kFloat32, nccl::kFloat64};
  return kTypes.at(static_cast<size_t>(dtype));
}

double factor_of(const Reduction& reduction) {
  const double divisor = reduction.op == ReduceOp::kAverage ? reduction.ranks : 1;
  return reduction.prescale * reduction.postscale / divisor;
}

// NCCL keeps partial results in the tensor's dtype, where the host keeps them in float32, whose
// range bfloat16 shares. Two ranks have no partial result.
bool may_overflow_early(const Reduction& reduction) {
  if (reduction.dtype != DType::kFloat16 || reduction.ranks <= 2) return false;
  return reduction.op == ReduceOp::kProduct || std::abs(factor_of(reduction)) * reduction.ranks > 1;
}

std::optional<Arithmetic> scaled_sum(const Kernels& kernels, const Reduction& reduction,
                                     Arithmetic arithmetic) {
  const DType part = part_of(reduction.dtype);
  const double factor = factor_of(reduction);
  // Above 1, an input could overflow although the result fits.
  if (!is_real_float(part) || !(std::abs(factor) <= 1)) return std::nullopt;
  double rounded = 0;
  kernels.narrow(part, &factor, arithmetic.factor.emplace().data(), 1);
  kernels.widen(part, arithmetic.factor->data(), &rounded, 1);
  // A 16-bit factor would bias every element alike, unless it is exact.
  if (std::abs(rounded - factor) > std::abs(factor) * 0x1p-23) return std::nullopt;
  return arithmetic;
}

std::optional<Arithmetic> arithmetic_of(const Kernels& kernels, const Collective& collective) {
  if (!reduces(collective.kind)) return Arithmetic();
  const Reduction& reduction = collective.reduction;
  const std::optional<nccl::DataType> type = type_of(part_of(reduction.dtype));
  if (!type || is_bitwise(reduction.op) || may_overflow_early(reduction)) return std::nullopt;
  const auto with = [&](nccl::Op op) {
    return Arithmetic{.type = *type, .element = size_of(part_of(reduction.dtype)), .op = op};
  };
  const ReduceOp op = reduction.op;
  if (reduction.dtype == DType::kBool) {
    return with(op == ReduceOp::kSum || op == ReduceOp::kMax ? nccl::kMax : nccl::kMin);
  }
  const bool sums = op == ReduceOp::kSum || op == ReduceOp::kAverage;
  if (reduction.prescale != 1.0 || reduction.postscale != 1.0) {
    return sums ? scaled_sum(kernels, reduction, with(nccl::kSum)) : std::nullopt;
  }
  // NCCL's integer average overflows, and its floating-point minimum and maximum ignore NaN.
  const bool integer = is_integer(reduction.dtype);
  if (op == ReduceOp::kSum) return with(nccl::kSum);
  if (op == ReduceOp::kAverage && !integer) {
    // NCCL multiplies by 1/n rounded to the dtype, which in 16 bits would bias every element alike.
    const bool is_exact = std::has_single_bit(static_cast<unsigned>(reduction.ranks));
    if (is_exact || size_of(reduction.dtype) > 2) return with(nccl::kAvg);
  }
  if (op == ReduceOp::kMin && integer) return with(nccl::kMin);
  if (op == ReduceOp::kMax && integer) return with(nccl::kMax);
  if (op == ReduceOp::kProduct && !is_complex(reduction.dtype)) return with(nccl::kProd);
  return std::nullopt;
}

bool all_equal(const std::vector<Range>& ranges) {
  return std::ranges::all_of(ranges, [&](Range r) { return r.size() == ranges.front().size(); });
}

// The NCCL calls for one tensor of a collective.
class Calls {
 public:
  Calls(const NcclComm& comm, const Collective& collective, const Arithmetic& arithmetic)
      : comm_(comm), nccl_(comm.library()), collective_(collective), arithmetic_(arithmetic) {}

  bool sends_and_receives() const {
    return collective_.kind == Kind::kAlltoall ||
           (collective_.kind == Kind::kAllgather && !all_equal(collective_.incoming));
  }

  void copy_own_part(const SegmentList::Segment& tensor) const {
    const Range sent = sent_to(comm_.self());
    comm_.gpu().copy_on_device(tensor.out + collective_.incoming[comm_.self()].begin,
                               tensor.in + sent.begin, sent.size());
  }

  void make(const SegmentList::Segment& tensor) const {
    const size_t count = tensor.range.size() / arithmetic_.element;
    if (collective_.kind == Kind::kAllgather && all_equal(collective_.incoming)) {
      call("ncclAllGather", nccl_.all_gather, tensor.in, tensor.out, count, arithmetic_.type);
    } else if (sends_and_receives()) {
      send_and_receive(tensor);
    } else if (collective_.kind == Kind::kReducescatter) {
      reduce_and_scatter(tensor);
    } else if (count != 0 && collective_.kind == Kind::kBroadcast) {
      call("ncclBroadcast", nccl_.broadcast, tensor.in, tensor.out, count, arithmetic_.type,
           static_cast<int>(collective_.root));
    } else if (count != 0) {
      call("ncclAllReduce", nccl_.all_reduce, tensor.in, tensor.out, count, arithmetic_.type,
           arithmetic_.op);
    }
  }

 private:
  template <typename Function, typename... Arguments>
  void call(const char* name, Function function, Arguments... arguments) const {
    comm_.check(function(arguments..., comm_.handle(), comm_.gpu().launch_stream()), name);
  }

  Range sent_to(size_t member) const {
    return collective_.outgoing[collective_.kind == Kind::kAlltoall ? member : 0];
  }

  void send_and_receive(const SegmentList::Segment& tensor) const {
    for (size_t member = 0; member < comm_.members(); ++member) {
      const Range sent = sent_to(member);
      const Range received = collective_.incoming[member];
      const int peer = static_cast<int>(member);
      if (member == comm_.self()) continue;
      if (sent.size() != 0) {
        call("ncclSend", nccl_.send, tensor.in + sent.begin, sent.size(), nccl::kUint8, peer);
      }
      if (received.size() != 0) {
        call("ncclRecv", nccl_.receive, tensor.out + received.begin, received.size(), nccl::kUint8,
             peer);
      }
    }
  }

  void reduce_and_scatter(const SegmentList::Segment& tensor) const {
    if (all_equal(collective_.outgoing)) {
      call("ncclReduceScatter", nccl_.reduce_scatter, tensor.in, tensor.out,
           collective_.outgoing.front().size() / arithmetic_.element, arithmetic_.type,
           arithmetic_.op);
      return;
    }
    for (size_t member = 0; member < comm_.members(); ++member) {
      const Range share = collective_.outgoing[member];
      if (share.size() == 0) continue;
      call("ncclReduce", nccl_.reduce, tensor.in + share.begin,
           member == comm_.self() ? tensor.out : nullptr, share.size() / arithmetic_.element,
           arithmetic_.type, arithmetic_.op, static_cast<int>(member));
    }
  }

  const NcclComm& comm_;
  const nccl::Library& nccl_;
  const Collective& collective_;
  const Arithmetic& arithmetic_;
};

}  // namespace

bool nccl_can_run(const Kernels& kernels, const Collective& collective) {
  // A rank that has joined may never have touched a GPU.
  return collective.absent.empty() && arithmetic_of(kernels, collective).has_value();
}

Task launch_with_nccl(NcclComm& comm, const Kernels& kernels, Collective collective) {
  Arithmetic arithmetic = arithmetic_of(kernels, collective).value_or(Arithmetic());
  if (arithmetic.factor) {
    comm.check(
        comm.library().create_scaled_sum(&arithmetic.op, arithmetic.factor->data(), arithmetic.type,
                                         nccl::kScalarHostImmediate, comm.handle()),
        "ncclRedOpCreatePreMulSum");
  }
  const Calls calls(comm, collective, arithmetic);
  const std::vector<SegmentList::Segment>& tensors = collective.data.segments();
  if (calls.sends_and_receives()) {
    calls.copy_own_part(tensors.front());
    // That may have waited for the stream until the communicator was aborted.
    Pause pause;
    co_await pause;
  }
  for (size_t first = 0; first < tensors.size(); first += kCallsPerGroup) {
    const size_t end = std::min(first + kCallsPerGroup, tensors.size());
    Pollable& launched = comm.group([&] {
      for (size_t index = first; index < end; ++index) calls.make(tensors[index]);
    });
    co_await launched;
  }
  if (arithmetic.factor) {
    comm.check(comm.library().destroy_op(arithmetic.op, comm.handle()), "ncclRedOpDestroy");
  }
}

}  // namespace hvd
