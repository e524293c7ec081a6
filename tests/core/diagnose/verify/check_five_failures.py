"""Each of the five failures, in each target: one command names it, and its bundle replays."""

import re
from pathlib import Path

import faulty_targets
import pytest
from processes import python

HERE = Path(__file__).parent
FAILURES = {
    "UnmaskedArgmax": ("text_encoder", r"(?s)should be.*modeling_clip\.py:\d+.*aten\.argmax"),
    "DataRace": ("masked_language_model", r"(?s)result varies.*embeddings \(modeling_bert\.py:\d+"),
    "Miscompiling": ("image_generator", r"(?s)backward graph.*should be.*reflection_pad2d_back"),
    "FetchingAhead": ("recommender", r"(?s)died in kernel .*planted_app\.py:\d+.*Segmentation"),
    "UnbuildableNanTest": (
        "image_decoder",
        r"(?s)stage: build.*crashed.*aten\.any.*planted_app\.py:\d+",
    ),
}


@pytest.mark.parametrize("fault", FAILURES)
@pytest.mark.parametrize("base", ["cpu", "cuda", "xpu"])
def test_one_command_names_it_and_its_bundle_replays(base, fault, tmp_path):
    (model, expected), out = FAILURES[fault], tmp_path / "bundle"
    env = faulty_targets.installed(tmp_path, planted=f"{fault}_{base}")
    mode = "max-autotune" if fault == "FetchingAhead" else "default"
    chosen = env | {"POLYFUSE_TARGET": "planted", "POLYFUSE_MODE": mode}

    command = "-m", "polyfuse", "verify", "-o", out, HERE / "planted_app.py", model
    found = python(*command, env=chosen, status=1)
    print(found.stderr)
    assert re.search(expected, found.stderr) and "finished" not in found.stdout
    assert (out / "data.safetensors").exists()

    replayed = python("-m", "polyfuse", "replay", out, env=env, status=1).stdout
    assert "FAILS" in replayed
    assert "PASSES" in python("-m", "polyfuse", "replay", out, "--target", base, env=env).stdout
