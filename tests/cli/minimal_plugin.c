// A PJRT plugin that only compiles and runs, as one without XLA inside would. It passes every call
// to the library at INNER_PLUGIN, except those that look into an executable or save one. It also
// lacks f64, and takes at most one option.

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

static const PJRT_Api *inner;
static PJRT_Api *api;

// Our one error is told from the inner plugin's by its address.
static char unimplemented;
#define OURS ((PJRT_Error *)&unimplemented)

static PJRT_Error *refuse(void *args) {
  (void)args;
  return OURS;
}

static void error_destroy(PJRT_Error_Destroy_Args *args) {
  if (args->error != OURS) inner->PJRT_Error_Destroy(args);
}

static void error_message(PJRT_Error_Message_Args *args) {
  if (args->error != OURS) return inner->PJRT_Error_Message(args);
  args->message = "this plugin only compiles and runs";
  args->message_size = strlen(args->message);
}

static PJRT_Error *error_code(PJRT_Error_GetCode_Args *args) {
  if (args->error != OURS) return inner->PJRT_Error_GetCode(args);
  args->code = PJRT_Error_Code_UNIMPLEMENTED;
  return NULL;
}

static PJRT_Error *from_host(PJRT_Client_BufferFromHostBuffer_Args *args) {
  return args->type == PJRT_Buffer_Type_F64 ? OURS : inner->PJRT_Client_BufferFromHostBuffer(args);
}

static PJRT_Error *create(PJRT_Client_Create_Args *args) {
  return args->num_options > 1 ? OURS : inner->PJRT_Client_Create(args);
}

const PJRT_Api *GetPjrtApi(void) {
  if (api) return api;
  void *library = dlopen(INNER_PLUGIN, RTLD_NOW);
  if (!library) return NULL;
  inner = ((const PJRT_Api *(*)(void))dlsym(library, "GetPjrtApi"))();
  api = memcpy(malloc(inner->struct_size), inner, inner->struct_size);
  api->PJRT_Error_Destroy = error_destroy;
  api->PJRT_Error_Message = error_message;
  api->PJRT_Error_GetCode = error_code;
  api->PJRT_Client_Create = create;
  api->PJRT_Client_BufferFromHostBuffer = from_host;
  api->PJRT_Executable_OptimizedProgram = (PJRT_Executable_OptimizedProgram *)refuse;
  api->PJRT_Executable_GetCostAnalysis = (PJRT_Executable_GetCostAnalysis *)refuse;
  api->PJRT_Executable_GetCompiledMemoryStats = (PJRT_Executable_GetCompiledMemoryStats *)refuse;
  api->PJRT_Executable_Serialize = (PJRT_Executable_Serialize *)refuse;
  return api;
}
