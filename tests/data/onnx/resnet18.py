"""Exports ResNet-18, with PyTorch's logits for two images, for the optional test.

It needs torch, timm, onnx and onnxruntime, and downloads the weights from Hugging Face:

    python tests/data/onnx/resnet18.py FOLDER
    REFLEXD_RESNET18=FOLDER ./dev test -R ResNet
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from cases import Case, write


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    # Smooth shapes under noise, so that both coarse and fine filters respond.
    torch.manual_seed(1)
    shapes = torch.nn.functional.interpolate(
        torch.randn(2, 3, 7, 7), size=224, mode="bilinear"
    )
    images = ((shapes + torch.randn(2, 3, 224, 224) / 4) * 64).round() / 64
    torch.onnx.export(
        model,
        (images[:1],),
        folder / "model.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    with torch.no_grad():
        logits = model(images)
    write(
        folder / "case.json",
        Case("resnet18", b"", atol=1e-3),
        steps=1,
        inputs={"image": np.split(images.numpy(), 2)},
        outputs={"logits": np.split(logits.numpy(), 2)},
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
