// In the timed mode an operator computes nothing. It is one kernel, which reads its arguments and
// writes its results at the speed of the GPU's memory. Whatever the host reads is zero, except that
// integers come back as it uploaded them, since DDP passes its buckets' layout through the device.

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <sstream>

#include "torch_device.h"

namespace sim {
namespace {

using torch::jit::Stack;

struct Traffic {
  c10::Device device = c10::kCUDA;
  size_t bytes = 0;
};

// Gathers the operators of a _foreach call into one kernel.
thread_local Traffic* fused = nullptr;

void finish(const Traffic& traffic, bool blocks, long speed = kMemoryBytesPerNanosecond) {
  if (fused != nullptr && !blocks) {
    *fused = {traffic.device, fused->bytes + traffic.bytes};
    return;
  }
  const InContext context(std::max<c10::DeviceIndex>(traffic.device.index(), 0));
  const CUstream stream = current_stream(traffic.device);
  if (traffic.bytes != 0) enqueue_traffic(stream, traffic.bytes, speed);
  if (blocks) cuStreamSynchronize(stream);
}

template <typename Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
}

// The value with other tensors in it.
template <typename Convert>
c10::IValue converted(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(converted(item, convert));
  return list;
}

void add(Traffic& traffic, const c10::IValue& value, size_t passes = 1) {
  each_tensor(value, [&](const at::Tensor& tensor) {
    if (!tensor.is_cuda()) return;
    traffic = {tensor.device(),
               traffic.bytes + passes * std::min(tensor.nbytes(), tensor.storage().nbytes())};
  });
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

Traffic traffic_of(const c10::FunctionSchema& schema, const Stack& arguments) {
  const std::string& name = schema.name();
  Traffic traffic;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& formal = schema.arguments()[index];
    const bool is_updated = is_written(formal) && !formal.is_out() && !name.ends_with("zero_") &&
                            !name.ends_with(":fill_") && !name.ends_with("copy_");
    add(traffic, arguments[index], is_updated ? 2 : 1);
  }
  return traffic;
}

void describe(std::string& key, const c10::IValue& value) {
  const auto append = [&](c10::IntArrayRef numbers) {
    key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
  };
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) describe(key, item);
  } else if (value.isInt()) {
    append(value.toInt());
  } else if (value.isBool()) {
    append(int64_t{value.toBool()});
  } else if (!value.isTensor()) {
    if (!value.isNone()) key += (std::ostringstream() << value).str();
  } else if (const at::Tensor& tensor = value.toTensor(); tensor.defined()) {
    append({static_cast<int64_t>(tensor.scalar_type()), tensor.dim()});
    append(tensor.sizes());
    append(tensor.strides());
  }
  key += ';';
}

Stack run_on(c10::DeviceType device, const c10::OperatorHandle& op, Stack stack) {
  for (c10::IValue& value : stack) {
    if (value.isDevice()) value = c10::Device(device);
    value = converted(value, [&](const at::Tensor& tensor) {
      return tensor.is_cuda() ? at::zeros(tensor.sizes(), tensor.options().device(device)) : tensor;
    });
  }
  op.callBoxed(stack);
  return stack;
}

// Results of the right shapes. They are kept, since many of torch's meta kernels are in Python.
const Stack& outline(const c10::OperatorHandle& op, const Stack& arguments, bool reads_values) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, Stack>;
  std::string key = op.operator_name().name + '.' + op.operator_name().overload_name;
  for (const c10::IValue& argument : arguments) describe(key, argument);
  std::unique_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  lock.unlock();  // Python's kernels take the GIL.
  const bool has_meta = !reads_values && op.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  Stack results = run_on(has_meta ? c10::kMeta : c10::kCPU, op, arguments);
  lock.lock();
  return known.emplace(key, std::move(results)).first->second;
}

// The argument that the operator returns as this result, if any.
const c10::IValue* returned(const c10::FunctionSchema& schema, const Stack& arguments,
                            const c10::Argument& result) {
  if (result.alias_info() == nullptr) return nullptr;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& formal = schema.arguments()[index];
    if (is_written(formal) && *formal.alias_info() == *result.alias_info()) {
      return &arguments[index];
    }
  }
  TORCH_CHECK(false, "the simulated GPU lacks the view ", schema.name());
}

}  // namespace

void time_copy(at::Tensor& to, const at::Tensor& from, bool blocks) {
  if (to.is_cuda() && from.is_cuda()) {
    return finish({to.device(), to.nbytes() + from.nbytes()}, false);
  }
  const at::Tensor& on_device = to.is_cuda() ? to : from;
  finish({on_device.device(), on_device.nbytes()}, blocks, kPcieBytesPerNanosecond);
  at::Tensor& uploaded = uploaded_to(on_device);
  if (to.is_cuda()) {
    if (at::isIntegralType(to.scalar_type(), false)) uploaded = from.clone();
  } else if (uploaded.defined() && uploaded.sizes() == to.sizes()) {
    to.copy_(uploaded);
  } else {
    to.zero_();
  }
}

void time_operator(const c10::OperatorHandle& op, Stack& stack, bool blocks) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  const bool resizes = schema.name() == "aten::resize_";
  Traffic traffic = traffic_of(schema, arguments);
  for (size_t index = 0; index < schema.returns().size(); ++index) {
    const auto shaped = [&] { return outline(op, arguments, blocks)[index]; };
    if (const c10::IValue* given = returned(schema, arguments, schema.returns()[index])) {
      // torch sizes the outputs of its structured operators, and leaves others empty.
      if (resizes || given->toTensor().numel() == 0) {
        resize(given->toTensor(), shaped().toTensor().sizes());
        add(traffic, *given);
      }
      stack.push_back(*given);
    } else {
      stack.push_back(converted(shaped(), [&](const at::Tensor& like) {
        return at::empty_strided(like.sizes(), like.strides(),
                                 like.options().device(traffic.device));
      }));
      add(traffic, stack.back());
    }
  }
  if (!resizes) finish(traffic, blocks);
}

void time_foreach(const c10::OperatorHandle& op, Stack* stack) {
  if (op.schema().returns().empty()) return time_operator(op, *stack, false);
  Traffic traffic;
  {
    const std::shared_ptr<Traffic> restore(std::exchange(fused, &traffic),
                                           [](Traffic* outer) { fused = outer; });
    // A loop over the tensors, which serves any device.
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  }
  finish(traffic, false);
}

}  // namespace sim
