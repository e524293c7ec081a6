# Three C programs that run models with neither Python nor PyTorch.
#
#   make                      exports and builds all three, into $(OUT)
#   make check                compares what each prints with eager PyTorch
#   make SIZE=tiny check      the same with small random models, and no download
#
# Each folder in $(OUT) then runs wherever it is copied to.
PYTHON ?= python3
SIZE ?= pretrained
OUT ?= build/$(SIZE)
# Such as `--only avx2`, for a quicker build.
BUILD_FLAGS ?=
# Any image file. Without one, `classify` is shown a drawing.
PICTURE ?=
CFLAGS ?= -O2 -Wall
MODELS = PYTHONPATH=..$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) models.py --size $(SIZE) --out $(OUT)
PROGRAMS := $(OUT)/minilm/embed $(OUT)/resnet/classify $(OUT)/smollm2/generate

.PHONY: all check
.SECONDARY:

all: $(PROGRAMS)

check: $(PROGRAMS)
	$(MODELS) check minilm resnet smollm2

$(OUT)/%.pf:
	$(MODELS) $(if $(PICTURE),--picture "$(PICTURE)") export $*

$(OUT)/minilm/libminilm.so: $(OUT)/minilm.pf
$(OUT)/resnet/libresnet.so: $(OUT)/resnet.pf
$(OUT)/smollm2/libsmollm2.so: $(OUT)/smollm2.pf
$(OUT)/%.so:
	$(PYTHON) -m polyfuse build $< -o $(@D) $(BUILD_FLAGS)

$(OUT)/minilm/embed: embed.c $(OUT)/minilm/libminilm.so
$(OUT)/resnet/classify: classify.c $(OUT)/resnet/libresnet.so
$(OUT)/smollm2/generate: generate.c $(OUT)/smollm2/libsmollm2.so
$(PROGRAMS): common.h
	$(CC) $(CFLAGS) $(@F).c -I$(@D) -L$(@D) -l$(notdir $(@D)) -Wl,-rpath,'$$ORIGIN' -o $@
