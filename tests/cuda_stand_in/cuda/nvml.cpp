// NVML, with which torch counts the GPUs without starting CUDA. Its header is in none of the packages we use.
#include <cuda_runtime_api.h>

#include "cuda/devices.h"

namespace {

enum NvmlResult { kSuccess = 0, kNotSupported = 3 };

}  // namespace

extern "C" {

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = stand_in::gpu_count();
  return kSuccess;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDART_VERSION;
  return kSuccess;
}

// torch insists that these exist.
int nvmlDeviceGetComputeRunningProcesses() { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }
int nvmlDeviceGetHandleByPciBusId_v2() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

}  // extern "C"
