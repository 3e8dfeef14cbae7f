// Device memory is host memory. It is never freed, so a stuck task can still use it. torch's allocator reuses it.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <vector>

#include "cuda/devices.h"
#include "cuda/streams.h"
#include "support.h"

using namespace stand_in;

namespace {

struct Allocation {
  size_t bytes = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int device = 0;
};

std::mutex allocations_mutex;
auto& allocations_by_start = never_destroyed<std::map<const char*, Allocation>>();

cudaError_t allocate(void** result, Allocation allocation) {
  allocation.bytes++;  // an empty allocation needs an address too
  void* start = mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard lock(allocations_mutex);
  allocations_by_start[static_cast<char*>(start)] = allocation;
  *result = start;
  return cudaSuccess;
}

Allocation allocation_at(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(allocations_mutex);
  const auto next = allocations_by_start.upper_bound(address);
  if (next == allocations_by_start.begin()) return {};
  const auto& [start, allocation] = *std::prev(next);
  return address < start + allocation.bytes ? allocation : Allocation{};
}

// Ordinary host memory, as opposed to pinned memory or a device's.
bool is_pageable(const void* pointer) { return allocation_at(pointer).type == cudaMemoryTypeUnregistered; }

}  // namespace

cudaError_t cudaMalloc(void** result, size_t bytes) {
  create_context();
  if (bytes > kBytesPerGpu) return cudaErrorMemoryAllocation;
  return allocate(result, {bytes, cudaMemoryTypeDevice, current_device()});
}

cudaError_t cudaMallocHost(void** result, size_t bytes) { return allocate(result, {bytes, cudaMemoryTypeHost}); }

cudaError_t cudaHostAlloc(void** result, size_t bytes, unsigned /*flags*/) {
  return cudaMallocHost(result, bytes);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kBytesPerGpu;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Allocation allocation = allocation_at(pointer);
  *attributes = {};
  attributes->type = allocation.type;
  attributes->device = allocation.device;
  return cudaSuccess;
}

// As in CUDA, a copy to pageable memory blocks the host, and a copy from it reads its source at once.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  Stream& stream = Stream::of(handle);
  if (is_pageable(target)) {
    stream.synchronize();
    std::memmove(target, source, bytes);
  } else if (is_pageable(source)) {
    const auto* start = static_cast<const char*>(source);
    stream.run_or_enqueue([target, staged = std::vector<char>(start, start + bytes)] {
      std::memcpy(target, staged.data(), staged.size());
    });
  } else {
    stream.run_or_enqueue([=] { std::memmove(target, source, bytes); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  Stream::of(cudaStreamLegacy).synchronize();
  std::memmove(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  Stream::of(stream).run_or_enqueue([=] { std::memset(target, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, cudaStreamLegacy);
}
