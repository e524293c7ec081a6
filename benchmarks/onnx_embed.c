// onnx_embed MODEL.onnx LEVEL TOKEN...    Prints MiniLM's summed states, by way of ONNX Runtime.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 384, MOST_TOKENS = 512 };
static const OrtApi* api;

static void check(OrtStatus* status) {
  if (status) fprintf(stderr, "%s\n", api->GetErrorMessage(status)), exit(1);
}

int main(int count, char** arguments) {
  static int64_t rows[3][MOST_TOKENS];
  const int64_t length = count - 3, shape[] = {1, length};
  for (int i = 0; i < length; ++i) rows[0][i] = atoi(arguments[3 + i]), rows[1][i] = 1;

  api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtMemoryInfo* memory;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "", &environment));
  check(api->CreateSessionOptions(&options));
  check(api->SetSessionGraphOptimizationLevel(options, atoi(arguments[2])));
  if (!atoi(arguments[2])) check(api->AddSessionConfigEntry(options, "session.disable_prepacking", "1"));
  check(api->CreateSession(environment, arguments[1], options, &session));
  check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));

  const char *names[] = {"input_ids", "attention_mask", "token_type_ids"}, *result = "last_hidden_state";
  OrtValue *inputs[3], *output = NULL;
  for (int n = 0; n < 3; ++n)
    check(api->CreateTensorWithDataAsOrtValue(memory, rows[n], length * 8, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, inputs + n));
  check(api->Run(session, NULL, names, (const OrtValue* const*)inputs, 3, &result, 1, &output));

  float* states;
  check(api->GetTensorMutableData(output, (void**)&states));
  for (int column = 0; column < WIDTH; ++column) {
    float sum = 0;
    for (int i = 0; i < length; ++i) sum += states[i * WIDTH + column];
    printf("%.6f ", sum);
  }
  printf("\n"), fflush(stdout);
}
