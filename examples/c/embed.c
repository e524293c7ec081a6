// embed "A sentence."    Prints MiniLM's embedding of it.
#include <ctype.h>

#include "minilm.h"
#include "common.h"

// WordPiece, for English: the longest known start of the word, and then likewise of the rest.
static void add_word(const char* word, int length) {
  const int64_t before = token_count;
  for (int start = 0, end; start < length; start = end) {
    char piece[128];
    int found = -1;
    for (end = length; end > start && length <= 100; --end) {
      const int size = sprintf(piece, "%s%.*s", start ? "##" : "", end - start, word + start);
      if ((found = find_word(piece, size)) >= 0) break;
    }
    if (found < 0) return token_count = before, add_special("[UNK]");
    add_token(found);
  }
}

static void tokenise(char* text) {
  for (char* at = text; *at; ++at) *at = tolower((unsigned char)*at);
  add_special("[CLS]");
  for (unsigned char *at = (unsigned char*)text, *end; *at; at = end) {
    end = at + 1;
    if (isspace(*at)) continue;
    while (!ispunct(*at) && *end && !isspace(*end) && !ispunct(*end)) ++end;
    add_word((char*)at, end - at);
  }
  add_special("[SEP]");
}

int main(int count, char** arguments) {
  need(count == 2, "usage: embed SENTENCE");
  read_words("words");
  tokenise(arguments[1]);

  minilm_instance* model;
  check(minilm_open("minilm.weights", getenv("ISA"), &model, &error));
  int64_t mask[MOST_TOKENS], shape[] = {1, token_count};
  for (int i = 0; i < token_count; ++i) mask[i] = 1;
  const DLTensor inputs[] = {tensor(tokens, kDLInt, 64, 2, shape), tensor(mask, kDLInt, 64, 2, shape)};
  DLManagedTensorVersioned* embedding = NULL;
  TIMED((release(embedding), check(minilm_run(model, inputs, 2, &embedding, 1, &error))));

  const float* values = embedding->dl_tensor.data;
  for (int i = 0; i < embedding->dl_tensor.shape[1]; ++i) printf("%s%.6f", i ? " " : "", values[i]);
  printf("\n"), fflush(stdout);
  release(embedding);
  minilm_close(model);
}
