"""A Stable Diffusion pipeline with its text encoder, UNet and VAE compiled, at two resolutions.

The weights are always random; any size but "tiny" is that of version 1.5. On a GPU it runs in
fp16 with CUDA graphs, and each picture is made 100 times.
"""

import copy

import torch
from common import Setup, agree, main
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import polyfuse

PROMPT = "a lighthouse in a storm"


def make_pipeline(tiny: bool) -> StableDiffusionPipeline:
    torch.manual_seed(0)
    width = 32 if tiny else 768
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    words = {word: n for n, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    text = CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=1 if tiny else 12,
        num_attention_heads=4 if tiny else 12,
        bos_token_id=0,
        eos_token_id=2,  # As in version 1.5, which makes the encoder pool at the largest token.
    )
    small_unet = {
        "block_out_channels": (16, 32),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "mid_block_type": None,
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    channels = (8, 16) if tiny else (128, 256, 512, 512)
    vae = AutoencoderKL(
        block_out_channels=channels,
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        layers_per_block=1 if tiny else 2,
        norm_num_groups=4 if tiny else 32,
    )
    unet = UNet2DConditionModel(64, cross_attention_dim=width, **(small_unet if tiny else {}))
    return StableDiffusionPipeline(
        vae=vae.eval().to(memory_format=torch.channels_last),
        text_encoder=CLIPTextModel(text).eval(),
        tokenizer=CLIPTokenizer(vocab=words, merges=[], model_max_length=77),
        unet=unet.eval().to(memory_format=torch.channels_last),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.012),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def draw(pipeline: StableDiffusionPipeline, height: int, width: int) -> torch.Tensor:
    noise = torch.Generator().manual_seed(1)
    return pipeline(PROMPT, height, width, 3, generator=noise, output_type="pt").images


def stable_diffusion(setup: Setup) -> float:
    tiny, on_gpu = setup.size == "tiny", setup.place.type != "cpu"
    eager = make_pipeline(tiny).to(setup.place, torch.float16 if on_gpu else torch.float32)
    eager.set_progress_bar_config(disable=True)

    fast = copy.deepcopy(eager)
    options = {**setup.options, "mode": "reduce-overhead" if on_gpu else None}
    fast.text_encoder = polyfuse.compile(fast.text_encoder, **options)
    fast.unet = polyfuse.compile(fast.unet, **options)
    fast.vae.decoder = polyfuse.compile(fast.vae.decoder, **options)  # Pipelines call `decode`.

    errors = []
    for resolution in [(16, 16), (24, 32)] if tiny else [(512, 512), (640, 768)]:
        first = draw(fast, *resolution)
        errors.append(agree(first, draw(eager, *resolution), 5e-2 if on_gpu else 1e-3))
        for run in range(1, 100 if on_gpu else 2):
            assert torch.equal(draw(fast, *resolution), first), f"run {run} gave other bits"
    return max(errors)


CASES = {"stable-diffusion": stable_diffusion}

if __name__ == "__main__":
    main(CASES, __doc__)
