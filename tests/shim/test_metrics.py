"""The suite's metrics against the libraries that the field uses."""

import functools

import jax
import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from algoperf_shim.workloads import metrics

words = st.lists(st.integers(1, 3), max_size=8)


@given(st.integers(0, 999), st.floats(0, 2))
def test_ssim_is_scikit_images(seed, noise):
    x, y = np.random.default_rng(seed).random((2, 1, 12, 10), np.float32)
    y = x + np.float32(noise) * y
    expected = structural_similarity(x[0], y[0], data_range=2.0)
    assert jax.jit(metrics.ssim)(x, y, np.array([2.0]))[0] == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.tuples(words, words), min_size=6, max_size=6))
def test_bleu_is_sacrebleus(pairs):
    sides = list(zip(*pairs, strict=True))
    guess, truth = (np.array([row + [0] * (8 - len(row)) for row in side]) for side in sides)
    said, meant = ([" ".join(map(str, row)) for row in side] for side in sides)
    expected = sacrebleu.corpus_bleu(said, [meant], smooth_method="none", tokenize="none").score
    assert metrics.bleu(jax.jit(metrics.ngram_counts)(guess, truth).sum(0)) == pytest.approx(
        expected, abs=1e-3
    )


@functools.cache
def levenshtein(a, b):
    if not a or not b:
        return len(a + b)
    return min(
        levenshtein(a[1:], b) + 1,
        levenshtein(a, b[1:]) + 1,
        levenshtein(a[1:], b[1:]) + (a[0] != b[0]),
    )


@given(words, words)
def test_edit_distance_is_its_definition(a, b):
    assert metrics.edit_distance(a, b) == levenshtein(tuple(a), tuple(b))
