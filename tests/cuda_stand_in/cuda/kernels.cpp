// Kernel launches do nothing, as operators.py computes instead. The exception is torch.cuda._sleep's kernel,
// which keeps its stream busy.
#include <cstdint>
#include <cstring>
#include <set>

#include "cuda/streams.h"
#include "support.h"

using namespace stand_in;

namespace {

constexpr int64_t kCyclesPerNanosecond = 2;

// Filled while torch's libraries load.
auto& sleep_kernels = never_destroyed<std::set<const void*>>();

// What stands between <<< and >>>.
struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local LaunchConfiguration next_launch;

}  // namespace

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  if (sleep_kernels.count(kernel)) {
    const int64_t cycles = *static_cast<int64_t*>(arguments[0]);
    const std::chrono::nanoseconds duration(cycles / kCyclesPerNanosecond);
    Stream::of(stream).enqueue([duration] { std::this_thread::sleep_for(duration); });
  }
  return cudaSuccess;
}

// The code that nvcc generates calls these.
extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void** /*binary*/, const char* kernel, char* /*on_device*/, const char* name) {
  if (std::strstr(name, "spin_kernel")) sleep_kernels.insert(kernel);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
