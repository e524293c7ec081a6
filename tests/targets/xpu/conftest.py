import os
import shutil

import torch

# From here on, every module that a test builds goes through the validator first. A GPU's modules
# convert to bf16 with an instruction that older validators do not know.
if shutil.which("spirv-val") and not torch.xpu.is_available():
    os.environ.setdefault("POLYFUSE_XPU_VALIDATE", "1")
