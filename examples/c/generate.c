// generate "A question?" [TOKENS]    Prints the answer of SmolLM2, whose weights have four bits.
#include <ctype.h>

#include "smollm2.h"
#include "common.h"

// Byte-pair encoding: join the two neighbours that make the earliest token, while any make one.
static void add_word(const char* word, int length) {
  int starts[MOST_TOKENS + 1], pieces = length;
  need(length <= MOST_TOKENS, "a word is too long");
  for (int i = 0; i <= length; ++i) starts[i] = i;
  for (;;) {
    int best = -1, earliest = word_count;
    for (int i = 0; i + 1 < pieces; ++i) {
      const int found = find_word(word + starts[i], starts[i + 2] - starts[i]);
      if (found >= 0 && found < earliest) best = i, earliest = found;
    }
    if (best < 0) break;
    memmove(starts + best + 1, starts + best + 2, (--pieces - best) * sizeof *starts);
  }
  for (int i = 0; i < pieces; ++i) add_token(find_word(word + starts[i], starts[i + 1] - starts[i]));
}

static int kind(unsigned char c) { return isalpha(c) || c > 127 ? 'a' : ispunct(c) ? '.' : 0; }

// A word is a run of letters or of marks, with the space before it. Anything else stands alone.
static void add_text(const char* text) {
  for (const char* end; *text; text = end) {
    const char* first = text + (*text == ' ' && kind(text[1]));
    for (end = first + 1; kind(*first) && kind(*end) == kind(*first);) ++end;
    add_word(text, end - text);
  }
}

// Runs the tokens from `first` on, which join the KV cache, and gives the likeliest next one.
static int predict(smollm2_instance* model, int64_t first) {
  int64_t count = token_count - first, positions[MOST_TOKENS];
  for (int i = 0; i < count; ++i) positions[i] = first + i;
  const DLTensor inputs[] = {tensor(tokens + first, kDLInt, 64, 2, (int64_t[]){1, count}), tensor(positions, kDLInt, 64, 1, &count)};
  DLManagedTensorVersioned* logits;
  check(smollm2_run(model, inputs, 2, &logits, 1, &error));
  const int64_t choices = logits->dl_tensor.shape[2];
  const int best = greatest((float*)logits->dl_tensor.data + (count - 1) * choices, choices);
  release(logits);
  return best;
}

static void answer(smollm2_instance* model, int64_t prompt, int most) {
  smollm2_reset(model);
  token_count = prompt;
  for (int64_t first = 0; token_count < prompt + most; first = token_count - 1) {
    const int next = predict(model, first);
    if (!strcmp(words[next], "<|im_end|>")) break;
    add_token(next);
  }
}

int main(int count, char** arguments) {
  need(count == 2 || count == 3, "usage: generate QUESTION [TOKENS]");
  read_words("words");
  add_special("<|im_start|>"), add_text("user\n"), add_text(arguments[1]), add_special("<|im_end|>"), add_text("\n");
  add_special("<|im_start|>"), add_text("assistant\n");
  const int64_t prompt = token_count;

  smollm2_instance* model;
  check(smollm2_open("smollm2.weights", getenv("ISA"), &model, &error));
  TIMED(answer(model, prompt, count == 3 ? atoi(arguments[2]) : 64));
  for (int64_t i = prompt; i < token_count; ++i) fputs(words[tokens[i]], stdout);
  printf("\n");
  smollm2_close(model);
}
