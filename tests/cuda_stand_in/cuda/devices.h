// The pretended GPUs. A "device" is numbered as the process sees it, and a "GPU" as the machine does.
#pragma once

#include <cstddef>

namespace stand_in {

constexpr int kMaxGpus = 16;
constexpr size_t kBytesPerGpu = size_t{4} << 30;

int gpu_count();
int gpu_of(int device);
int current_device();

// CUDA makes a device's context at its first use, and torch asks which devices have one.
void create_context();
bool has_context(int device);

}  // namespace stand_in
