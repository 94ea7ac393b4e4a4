// The functions of Triton's C API that the strategy looks up. Errors and messages are allocated,
// so the leak check notices one that the strategy does not free.
#include "fake_triton.hpp"

#include <new>

namespace fake {

thread_local Fault fault;
thread_local std::string log;

template <typename Action>
static Error* unless_faulty(Action action) {
  if (fault.calls_before >= 0 && fault.calls_before-- == 0) {
    if (fault.throws) throw std::bad_alloc();
    return new Error{1, "a fault"};
  }
  action();
  return nullptr;
}

// It has no terminating zero, so that reading past its end is noticed.
using Message = std::vector<char>;

extern "C" {

Error* TRITONSERVER_LogMessage(int, const char*, int, const char* text) {
  log += text;
  return nullptr;
}

Error* TRITONSERVER_ErrorNew(int code, const char* text) { return new Error{code, text}; }

void TRITONSERVER_ErrorDelete(Error* error) { delete error; }

Error* TRITONBACKEND_ModelConfig(Model* model, uint32_t, Message** message) {
  return unless_faulty([&] { *message = new Message(model->config.begin(), model->config.end()); });
}

Error* TRITONBACKEND_ModelRepository(Model* model, int*, const char** folder) {
  return unless_faulty([&] { *folder = model->folder.c_str(); });
}

Error* TRITONBACKEND_ModelVersion(Model*, uint64_t* version) {
  return unless_faulty([&] { *version = 1; });
}

Error* TRITONSERVER_MessageSerializeToJson(Message* message, const char** text, size_t* size) {
  return unless_faulty([&] {
    *text = message->data();
    *size = message->size();
  });
}

Error* TRITONSERVER_MessageDelete(Message* message) {
  delete message;
  return nullptr;
}

Error* TRITONBACKEND_RequestInputCount(Request* request, uint32_t* count) {
  return unless_faulty([&] { *count = request->inputs.size(); });
}

Error* TRITONBACKEND_RequestInputByIndex(Request* request, uint32_t index, Shape** input) {
  return unless_faulty([&] { *input = &request->inputs[index]; });
}

Error* TRITONBACKEND_InputProperties(Shape* input, const char**, int*, const int64_t** shape,
                                     uint32_t* rank, uint64_t*, uint32_t*) {
  return unless_faulty([&] {
    *shape = input->data();
    *rank = input->size();
  });
}

Error* TRITONBACKEND_RequestParameterCount(Request* request, uint32_t* count) {
  return unless_faulty([&] { *count = request->parameters.size(); });
}

Error* TRITONBACKEND_RequestParameter(Request* request, uint32_t index, const char** name,
                                      int* type, const void** value) {
  return unless_faulty([&] {
    const Parameter& parameter = request->parameters[index];
    *name = parameter.name.c_str();
    *type = parameter.type;
    *value = &parameter.value;
  });
}

Error* TRITONSERVER_InferenceRequestPriorityUInt64(Request* request, uint64_t* priority) {
  return unless_faulty([&] { *priority = request->priority; });
}

Error* TRITONSERVER_InferenceRequestSetIntParameter(Request* request, const char* name,
                                                    int64_t value) {
  return unless_faulty([&] { request->parameters.push_back({name, kInteger, value}); });
}

}  // extern "C"
}  // namespace fake
