// Making streams, running their tasks, and waiting for them.
#include "cuda/streams.h"

#include <pthread.h>

#include <vector>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "support.h"

namespace stand_in {
namespace {

// CUDA's launch queue is finite too, so a host that runs ahead of a stuck GPU blocks in the end.
constexpr long kQueueCapacity = 1024;

std::mutex all_streams_mutex;
auto& all_streams = never_destroyed<std::vector<Stream*>>();

Stream* create_stream(int device) {
  std::lock_guard lock(all_streams_mutex);
  return all_streams.emplace_back(new Stream(device));
}

Stream& default_stream(int device) {
  static std::once_flag created[kMaxGpus];
  static Stream* streams[kMaxGpus];
  std::call_once(created[device], [device] { streams[device] = create_stream(device); });
  return *streams[device];
}

std::vector<Mark> ends_of_streams(int device) {
  std::lock_guard lock(all_streams_mutex);
  std::vector<Mark> ends;
  for (const Stream* stream : all_streams) {
    if (stream->device == device) ends.push_back(stream->end());
  }
  return ends;
}

}  // namespace

bool Mark::is_reached() const { return !stream || stream->finished() >= tasks_before; }

Stream& Stream::of(cudaStream_t handle) {
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? default_stream(current_device()) : *reinterpret_cast<Stream*>(handle);
}

void Stream::enqueue(Task task) {
  if (Graph* graph = capture) {
    graph->tasks.push_back(std::move(task));
    return;
  }
  spin_until([this] { return enqueued_ - finished_ < kQueueCapacity; });
  std::lock_guard lock(mutex_);
  queue_.push_back(std::move(task));
  // torch makes streams by the hundred and uses few, so the thread starts with the first task.
  if (enqueued_++ == 0) std::thread(&Stream::run_tasks, this).detach();
  has_tasks_.notify_one();
}

void Stream::run_or_enqueue(Task task) {
  if (!capture && end().is_reached()) {
    task();
  } else {
    enqueue(std::move(task));
  }
}

void Stream::synchronize() const {
  spin_until([mark = end()] { return mark.is_reached(); });
}

void Stream::run_tasks() {
  pthread_setname_np(pthread_self(), "stand-in stream");
  while (true) {
    std::unique_lock lock(mutex_);
    has_tasks_.wait(lock, [this] { return !queue_.empty(); });
    const Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    finished_++;
  }
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(create_stream(current_device()));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Stream::of(stream).end().is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const Stream& stream = Stream::of(handle);
  if (stream.capture) return cudaErrorStreamCaptureUnsupported;
  stream.synchronize();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  for (const Mark& end : ends_of_streams(current_device())) spin_until([&] { return end.is_reached(); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  Stream::of(stream).enqueue([=] { function(argument); });
  return cudaSuccess;
}
