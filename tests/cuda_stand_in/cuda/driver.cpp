// The little that torch asks of the driver, libcuda.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "cuda/devices.h"

namespace {

// torch only checks that there is a context.
const auto the_context = reinterpret_cast<CUcontext>(1);

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// torch looks up many functions at once, and fails if one is missing, though it calls few.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  void* modelled = dlsym(RTLD_DEFAULT, name);
  *function = modelled ? modelled : reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = stand_in::has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = the_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the CUDA stand-in's driver";
  return CUDA_SUCCESS;
}
