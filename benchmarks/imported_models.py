"""An imported ViT and ResNet-50 on one rank, against the same modules in eager torch."""

import argparse

import numpy as np
import torch
from common import race, report
from transformers import AutoModelForImageClassification

import graphsdk as gs

MODELS = ["google/vit-base-patch16-224", "microsoft/resnet-50"]
IMAGE = (3, 224, 224)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--rounds", type=int, default=7)
arguments = parser.parse_args()
torch.set_num_threads(arguments.threads)
torch.manual_seed(0)


def compare(name, model, graph, session, batch):
    pixels = torch.randn(batch, *IMAGE)
    feeds = {"pixel_values": pixels.numpy()}

    def eager():
        with torch.inference_mode():
            return model(pixels).logits.numpy()

    def imported():
        return session.run(graph, feeds)[0]

    np.testing.assert_allclose(imported(), eager(), atol=1e-4)
    times = race({"graphsdk": imported, "eager torch": eager}, calls=max(1, 4 // batch), rounds=arguments.rounds)
    report(f"{name}, batch {batch}: {times['graphsdk'] / times['eager torch']:.2f} times eager torch's time", times)


for name in MODELS:
    model = AutoModelForImageClassification.from_pretrained(name).eval()
    graph = gs.from_torch(model, (torch.randn(2, *IMAGE),), dynamic_shapes=({0: "batch"},))
    with gs.Session() as session:
        for batch in (1, 8):
            compare(name, model, graph, session, batch)
