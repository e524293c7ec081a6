import os
import shutil

# From here on, every module that a test builds goes through the validator first.
if shutil.which("spirv-val"):
    os.environ.setdefault("POLYFUSE_XPU_VALIDATE", "1")
