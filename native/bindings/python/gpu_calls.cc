#include "bindings/python/gpu_calls.h"

#include <pybind11/stl.h>

#include <bit>
#include <stdexcept>
#include <utility>

#include "bindings/python/tensors.h"

namespace py = pybind11;

namespace hvd {

py::tuple allocate_on_gpu(py::handle like, const std::vector<int64_t>& shape) {
  const auto fields = py::reinterpret_borrow<py::tuple>(like);
  return fields[3](fields[2], shape);
}

void GpuResults::expect(const Operation& operation, py::list inputs, py::list results) {
  expected_.insert_or_assign(&operation, Expected{std::move(inputs), std::move(results)});
}

// Freeing a tensor can run any Python code, so that happens outside the table.
void GpuResults::forget(const Operation& operation) { std::ignore = expected_.extract(&operation); }

void GpuResults::allocate(Engine& engine) {
  while (const auto request = engine.registry().take_memory_request()) {
    const Operation& operation = *request->operation;
    if (operation.done()) continue;
    Expected expected = expected_.at(&operation);
    cuda::Stream stream = nullptr;
    std::vector<std::byte*> addresses;
    {
      // In a new thread, the framework would otherwise take GPU 0 for the current one, and open it.
      const Gpu::Scope scope(*request->gpu);
      for (size_t index = 0; index < request->shapes.size(); ++index) {
        const py::tuple made = allocate_on_gpu(expected.inputs[index], request->shapes[index]);
        expected.results.append(made[0]);
        addresses.push_back(data_of(made[1]));
        stream = gpu_location_of(made[1]).value_or(GpuLocation()).stream;
      }
    }
    if (operation.done()) continue;
    if (request->gpu->is_capturing(stream)) {
      throw std::runtime_error("its stream is being captured in a CUDA graph; synchronize first");
    }
    // That handle means another stream on each thread, and the default stream waits for them all.
    if (std::bit_cast<uintptr_t>(stream) == cuda::kStreamPerThread) stream = nullptr;
    // The stream may still use this memory in work that was queued after the call.
    auto allocated = std::make_unique<GpuEvent>(request->gpu);
    allocated->record(stream);
    engine.registry().give_memory(*request->operation, std::move(addresses), std::move(allocated));
  }
}

void FollowedOperations::add(std::shared_ptr<Operation> operation, py::object tensors) {
  followed_.push_back({std::move(operation), std::move(tensors)});
  sweep();
}

void FollowedOperations::sweep() {
  while (!followed_.empty() && followed_.front().operation->done()) {
    const Followed oldest = std::move(followed_.front());
    followed_.pop_front();
    if (!oldest.operation->failure) continue;
    const std::shared_ptr<GpuWork> work = std::move(oldest.operation->gpu->work);
    if (work && oldest.tensors) await_aborted_kernel(*work, *oldest.operation->gpu);
    if (!failed_) failed_ = oldest.operation;
  }
}

std::shared_ptr<Operation> FollowedOperations::running() {
  sweep();
  return followed_.empty() ? nullptr : followed_.front().operation;
}

void await_aborted_kernel(const GpuWork& work, const GpuState& gpu) noexcept {
  constexpr auto kTimeToEnd = std::chrono::seconds(2);
  work.await_end(gpu.stream, gpu.failed_at + kTimeToEnd);
}

}  // namespace hvd
