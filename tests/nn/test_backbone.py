"""The backbone's preprocessing and pooling against each model's own image processor and outputs."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from foreknow.nn.backbone import Backbone

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
SQUARE = {"size": {"height": 8, "width": 8}}
TEXT = SIZES | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
CASES = {
    "vit": (VISION, SQUARE, 1),
    "vit-rectangle": (VISION | {"image_size": [8, 12]}, {"size": {"height": 8, "width": 12}, "do_normalize": False}, 1),
    "vit_mae": (VISION, SQUARE | {"rescale_factor": 0.01, "resample": 0}, 1),
    "deit": (VISION, SQUARE | {"do_center_crop": False}, 2),
    "dinov2_with_registers": (
        VISION | {"num_register_tokens": 3},
        SQUARE | {"image_processor_type": "ViTImageProcessor"},
        4,
    ),
    "siglip": ({"vision_config": VISION, "text_config": TEXT}, SQUARE, 0),
    "clip": ({"vision_config": VISION, "text_config": TEXT}, SQUARE | {"do_center_crop": False}, 1),
    "resnet": (
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
        {
            "size": {"height": 16, "width": 16},
            "do_center_crop": False,
            "image_processor_type": "MobileViTImageProcessor",
        },
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_features_follow_the_models_processor_and_token_layout(case, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("foreknow.nn.backbone.use_mixed_precision", lambda *_: torch.no_grad())
    settings, preprocessing, prefix_count = CASES[case]
    config = transformers.AutoConfig.for_model(case.split("-")[0], initializer_range=0.5, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(source := tmp_path / "source")
    (source / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8))
    image.save(path := str(tmp_path / "image.png"))
    inputs = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")(image, return_tensors="pt")
    model.config.mask_ratio = 0.0
    outputs = getattr(model, "vision_model", model)(**inputs)
    states = outputs.last_hidden_state[0]
    if prefix_count is None:
        summary = []
        patches = states.flatten(1).T
    else:
        summary = [outputs.pooler_output[0] if case in ("siglip", "clip") else states[0]]
        patches = states[prefix_count:]
    expected = torch.cat([*summary, patches.mean(0), patches.amax(0)]).detach().numpy()
    backbone = Backbone(str(source))
    assert backbone.compute_features([path], ["row 1"])[0] == pytest.approx(expected, abs=1e-4)
    backbone.write_pretrained(tmp_path / "stored")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty_cache"))
    restored = Backbone(str(tmp_path / "stored"), json.loads(json.dumps(backbone.preprocessing)))
    assert restored.compute_features([path], ["row 1"])[0] == pytest.approx(expected, abs=1e-4)
