"""Made-up embeddings, and the measure of a search among them."""

import re

import numpy as np

from replaydb._features.embeddings.codes.sketch import Sketch
from support import ROOT


def isotropic(count, dim, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dim)).astype(np.float32)


def steep(count, dim, seed=0):
    """As among real embeddings, variance falls off along axes in general position. Each seed has its own axes."""
    axes = np.linalg.qr(isotropic(dim, dim, seed + 1000)).Q
    return (isotropic(count, dim, seed) * (2 + np.arange(dim)) ** -0.75 @ axes).astype(np.float32)


def recall_at_10(buffer, ids, vectors, queries):
    units = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    truth = ids[np.argpartition(queries @ units.T, -10)[:, -10:]]
    found = buffer.nearest(queries, 10)
    return np.mean([np.isin(batch.ids, best).mean() for batch, best in zip(found, truth, strict=True)])


def documented_decoder():
    namespace = {}
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing/codes.md").read_text(), re.DOTALL)[-1], namespace
    )
    return namespace["decode"]


def sketch_of(codec, codes):
    sketch = Sketch(codec, len(codes))
    sketch.put(np.arange(len(codes)), codes)
    return sketch
