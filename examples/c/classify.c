// classify picture.ppm    Prints ResNet-50's label for it, and the label's probability.
#include "resnet.h"
#include "common.h"

int main(int count, char** arguments) {
  need(count == 2, "usage: classify PICTURE.ppm");
  read_words("words");

  // The model takes bytes, by row, column and colour, as the file has them.
  FILE* file = fopen(arguments[1], "rb");
  int width, height;
  need(file && fscanf(file, "P6 %4d %4d 255%*c", &width, &height) == 2 && width > 0 && height > 0, "cannot read it as a binary PPM file");
  unsigned char* pixels = malloc(3 * width * height);
  need(pixels && fread(pixels, 3 * width, height, file) == (size_t)height, "the picture is cut short");
  fclose(file);

  resnet_instance* model;
  check(resnet_open("resnet.weights", getenv("ISA"), &model, &error));
  const DLTensor picture = tensor(pixels, kDLUInt, 8, 3, (int64_t[]){height, width, 3});
  DLManagedTensorVersioned* result = NULL;
  TIMED((release(result), check(resnet_run(model, &picture, 1, &result, 1, &error))));

  const float* probabilities = result->dl_tensor.data;
  const int64_t best = greatest(probabilities, result->dl_tensor.shape[0]);
  printf("%.6f %s\n", probabilities[best], words[best]);
  release(result);
  resnet_close(model);
  free(pixels);
}
