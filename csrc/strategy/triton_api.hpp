// The part of Triton's C API that the strategy calls. It is looked up in the running server, so
// one build serves every release and needs none of Triton's libraries.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>

namespace tritonbatch::strategy {

// Triton's own objects, which the strategy only passes around.
struct Error;
struct Input;
struct Message;
struct Model;
struct Request;

// The values of Triton's enums that are used here.
constexpr int kInvalidArgument = 3;
constexpr int kLogWarning = 1;
constexpr int kIntegerParameter = 1;

struct TritonApi {
  Error* (*log_message)(int level, const char* file, int line, const char* text);
  Error* (*error_new)(int code, const char* text);
  void (*error_delete)(Error*);
  Error* (*model_config)(Model*, uint32_t format, Message**);
  Error* (*model_repository)(Model*, int* kind, const char** folder);
  Error* (*model_version)(Model*, uint64_t*);
  Error* (*message_to_json)(Message*, const char** text, size_t* size);
  Error* (*message_delete)(Message*);
  Error* (*input_count)(Request*, uint32_t*);
  Error* (*input_at)(Request*, uint32_t index, Input**);
  Error* (*input_properties)(Input*, const char** name, int* type, const int64_t** shape,
                             uint32_t* rank, uint64_t* bytes, uint32_t* buffers);
  Error* (*parameter_count)(Request*, uint32_t*);
  Error* (*parameter_at)(Request*, uint32_t index, const char** name, int* type,
                         const void** value);
  // These two belong to the API for clients. Triton does not document that they also take the
  // request that a strategy is given, but it is the same object.
  Error* (*priority)(Request*, uint64_t*);
  Error* (*set_integer_parameter)(Request*, const char* name, int64_t value);

  // The name of a function that this server lacks, or null if it has them all.
  const char* missing = nullptr;

  TritonApi() {
    find(log_message, "TRITONSERVER_LogMessage");
    find(error_new, "TRITONSERVER_ErrorNew");
    find(error_delete, "TRITONSERVER_ErrorDelete");
    find(model_config, "TRITONBACKEND_ModelConfig");
    find(model_repository, "TRITONBACKEND_ModelRepository");
    find(model_version, "TRITONBACKEND_ModelVersion");
    find(message_to_json, "TRITONSERVER_MessageSerializeToJson");
    find(message_delete, "TRITONSERVER_MessageDelete");
    find(input_count, "TRITONBACKEND_RequestInputCount");
    find(input_at, "TRITONBACKEND_RequestInputByIndex");
    find(input_properties, "TRITONBACKEND_InputProperties");
    find(parameter_count, "TRITONBACKEND_RequestParameterCount");
    find(parameter_at, "TRITONBACKEND_RequestParameter");
    find(priority, "TRITONSERVER_InferenceRequestPriorityUInt64");
    find(set_integer_parameter, "TRITONSERVER_InferenceRequestSetIntParameter");
  }

  // Tells whether a call succeeded, and frees its error if it did not.
  bool ok(Error* error) const {
    if (error && error_delete) error_delete(error);
    return !error;
  }

  void warn(const char* text) const {
    if (!log_message || !ok(log_message(kLogWarning, "batchstrategy", 0, text))) {
      std::fprintf(stderr, "%s\n", text);
    }
  }

 private:
  template <typename Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
    if (!function && !missing) missing = name;
  }
};

inline const TritonApi& triton() {
  static const TritonApi api;
  return api;
}

}  // namespace tritonbatch::strategy
