// Capturing and launching graphs.
#include "cuda/graphs.h"

namespace stand_in {
namespace {

std::atomic<Graph*> in_progress{nullptr};
thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

}  // namespace

void Graph::include(Stream& stream) {
  if (stream.capture) return;
  stream.capture = this;
  streams.push_back(&stream);
}

Graph* capture_in_progress() { return in_progress; }

bool permit_unsafe_call() {
  Graph* graph = in_progress;
  if (!graph || graph->mode != cudaStreamCaptureModeGlobal) return true;
  if (mode_of_thread != cudaStreamCaptureModeGlobal) return true;
  graph->is_invalidated = true;
  return false;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static std::atomic<unsigned long long> captures{0};
  auto* graph = new Graph;
  graph->id = ++captures;
  graph->mode = mode;
  graph->include(Stream::of(stream));
  in_progress = graph;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t* result) {
  Graph* graph = Stream::of(origin).capture;
  if (!graph) return cudaErrorIllegalState;
  for (Stream* stream : graph->streams) stream->capture = nullptr;
  in_progress = nullptr;
  *result = reinterpret_cast<cudaGraph_t>(graph);
  return graph->is_invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = Stream::of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* result, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependency_count) {
  Graph* graph = Stream::of(stream).capture;
  if (id) *id = graph ? graph->id : 0;
  if (result) *result = reinterpret_cast<cudaGraph_t>(graph);
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// Claims one node, as torch warns of an empty graph, and hands out none.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t* nodes, size_t* count) {
  *count = nodes ? 0 : 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Task& task : reinterpret_cast<Graph*>(executable)->tasks) Stream::of(stream).enqueue(task);
  return cudaSuccess;
}
