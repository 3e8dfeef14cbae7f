// Counting, choosing and describing devices.
#include "cuda/devices.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <sstream>
#include <vector>

#include "support.h"

namespace stand_in {
namespace {

thread_local int chosen_device = 0;
std::atomic<bool> contexts[kMaxGpus];

std::vector<int> read_visible_gpus() {
  std::vector<int> gpus;
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!setting) {
    for (int gpu = 0; gpu < gpu_count(); gpu++) gpus.push_back(gpu);
    return gpus;
  }
  // As in CUDA, the list ends at the first entry that is not a GPU.
  std::istringstream entries(setting);
  for (int gpu; gpus.size() < kMaxGpus && entries >> gpu && 0 <= gpu && gpu < gpu_count(); entries.ignore()) {
    gpus.push_back(gpu);
  }
  return gpus;
}

// What CUDA settles at its first call. Later changes to the environment have no effect.
struct Runtime {
  const pid_t started_in = getpid();
  const std::vector<int> visible_gpus = read_visible_gpus();
};

const Runtime& runtime() {
  static const auto& started = never_destroyed<Runtime>();
  return started;
}

bool is_device(int device) { return 0 <= device && device < static_cast<int>(runtime().visible_gpus.size()); }

}  // namespace

int gpu_count() {
  const char* setting = std::getenv("STAND_IN_GPUS");
  if (!setting || !*setting) return 4;
  char* rest;
  const long count = std::strtol(setting, &rest, 10);
  if (*rest || count < 0 || count > kMaxGpus) {
    give_up("STAND_IN_GPUS must be a number from 0 to " + std::to_string(kMaxGpus));
  }
  return count;
}

int gpu_of(int device) { return runtime().visible_gpus.at(device); }
int current_device() { return chosen_device; }
void create_context() { contexts[chosen_device] = true; }
bool has_context(int device) { return 0 <= device && device < kMaxGpus && contexts[device]; }

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = runtime().visible_gpus.size();
  if (runtime().started_in != getpid()) return cudaErrorInitializationError;  // CUDA does not survive a fork
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  runtime();  // this call starts CUDA too
  *device = chosen_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  chosen_device = device;
  create_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  *properties = {};
  std::strcpy(properties->name, "CUDA stand-in");
  std::memset(properties->uuid.bytes, 0x11 * (gpu_of(device) + 1), sizeof properties->uuid.bytes);
  properties->pciBusID = gpu_of(device);
  properties->totalGlobalMem = kBytesPerGpu;
  // The rest only has to be plausible, as torch divides by it.
  properties->major = 8;
  properties->multiProcessorCount = 4;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = 65535;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int capacity, int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  std::snprintf(text, capacity, "0000:%02x:00.0", gpu_of(device));
  return cudaSuccess;
}

// No optional feature is supported.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int /*device*/) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int /*device*/, int /*peer*/) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

const char* cudaGetErrorString(cudaError_t error) {
  thread_local char text[48];
  std::snprintf(text, sizeof text, "error %d of the CUDA stand-in", error);
  return text;
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
