// An event is a mark in a stream. torch's watchdog learns from one that a collective has ended.
#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/streams.h"
#include "support.h"

using namespace stand_in;

// What a cudaEvent_t points to. One thread may record it while another asks about it.
struct CUevent_st {
  struct Recording {
    Mark mark;
    Graph* capture = nullptr;  // the graph that its stream was capturing
  };

  void set(Recording recording) {
    std::lock_guard lock(mutex_);
    latest_ = recording;
  }

  Recording get() {
    std::lock_guard lock(mutex_);
    return latest_;
  }

 private:
  std::mutex mutex_;
  Recording latest_;
};

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  create_context();
  const Stream& stream = Stream::of(handle);
  event->set({stream.end(), stream.capture});
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (!permit_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
  return event->get().mark.is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  spin_until([mark = event->get().mark] { return mark.is_reached(); });
  return cudaSuccess;
}

// Events keep no time.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  Stream& stream = Stream::of(handle);
  const auto recording = event->get();
  const Mark mark = recording.mark;
  if (recording.capture && recording.capture == capture_in_progress()) {
    recording.capture->include(stream);  // this is how a capture spreads to NCCL's stream
  } else if (mark.stream != &stream && !mark.is_reached()) {
    stream.enqueue([mark] { sleep_until([&] { return mark.is_reached(); }); });
  }
  return cudaSuccess;
}
