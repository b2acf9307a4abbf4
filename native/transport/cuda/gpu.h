#pragma once

#include <memory>

#include "transport/channel.h"
#include "transport/cuda/cuda_api.h"

namespace hvd {

// One GPU, in the primary context that the frameworks use too. Any thread may call it, and keeps
// its own current context. Device addresses are pointers that must not be dereferenced.
class Gpu {
 public:
  static constexpr size_t kPinnedBytes = size_t{8} << 20;

  // Makes the GPU's context current while it lives, and allows calls although the program is
  // capturing a graph on some stream.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Gpu& gpu_;
    cuda::Result entered_;  // after a failure the next call fails too, and is reported
    int capture_mode_ = cuda::kCaptureModeRelaxed;
  };

  // `ordinal` counts the visible devices.
  explicit Gpu(int ordinal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() { release(); }

  int ordinal() const { return ordinal_; }
  // Equal for two ranks, on any hosts, if they share a GPU or are MIG instances of one.
  using Identity = std::array<char, 64>;
  const Identity& identity() const { return identity_; }
  // NCCL's kernels run here, one after another, each behind the streams of its tensors.
  cuda::Stream launch_stream() const { return launch_stream_; }
  // Both are for the one collective that is going through the host. This stream waits for no other.
  cuda::Stream copy_stream() const { return copy_stream_; }
  std::byte* pinned() const { return pinned_; }

  // These two use copy_stream(), and the third launch_stream().
  void copy_to_host(std::byte* to, const std::byte* from, size_t bytes) const;
  void copy_to_device(std::byte* to, const std::byte* from, size_t bytes) const;
  void copy_on_device(std::byte* to, const std::byte* from, size_t bytes) const;
  // Waits until copy_stream() touches no memory any more.
  void synchronize() const noexcept;

  bool is_capturing(cuda::Stream stream) const;

 private:
  friend class GpuEvent;
  void check(cuda::Result result, const char* call) const;
  void acquire();
  void release() noexcept;

  const cuda::Driver& driver_;
  const int ordinal_;
  cuda::Device device_ = 0;
  Identity identity_{};
  cuda::Context context_ = nullptr;
  cuda::Stream launch_stream_ = nullptr;
  cuda::Stream copy_stream_ = nullptr;
  std::byte* pinned_ = nullptr;
};

// Arrives when a stream has done the work that it had at the latest `record`.
class GpuEvent final : public Pollable {
 public:
  explicit GpuEvent(std::shared_ptr<const Gpu> gpu);
  ~GpuEvent() override;

  GpuEvent& record(cuda::Stream stream);
  bool arrived() override;
  // What is queued on `stream` from now on runs after that work.
  void hold_up(cuda::Stream stream) const;
  const std::shared_ptr<const Gpu>& gpu() const { return gpu_; }

 private:
  std::shared_ptr<const Gpu> gpu_;
  cuda::Event event_ = nullptr;
};

}  // namespace hvd
