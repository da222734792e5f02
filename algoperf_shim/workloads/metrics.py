"""The official workloads' metrics, for small batches."""

import jax
import jax.numpy as jnp
import numpy as np

_SSIM_WINDOW = 7
_BLEU_ORDER = 4


def ssim(x: jax.Array, y: jax.Array, data_range: jax.Array) -> jax.Array:
    """Returns each image pair's structural similarity (Wang et al. 2004), in 7 × 7 windows."""

    def mean(images: jax.Array) -> jax.Array:
        for window in ((1, _SSIM_WINDOW, 1), (1, 1, _SSIM_WINDOW)):
            images = jax.lax.reduce_window(images, 0.0, jax.lax.add, window, (1, 1, 1), "VALID")
        return images / _SSIM_WINDOW**2

    mx, my, unbias = mean(x), mean(y), _SSIM_WINDOW**2 / (_SSIM_WINDOW**2 - 1)
    covariance = unbias * (mean(x * y) - mx * my)
    variances = unbias * (mean(x * x + y * y) - mx * mx - my * my)
    c1, c2 = ((k * data_range[:, None, None]) ** 2 for k in (0.01, 0.03))
    local = (
        (2 * mx * my + c1) * (2 * covariance + c2) / ((mx * mx + my * my + c1) * (variances + c2))
    )
    return local.mean(axis=(1, 2))


def ngram_counts(guess: jax.Array, truth: jax.Array) -> jax.Array:
    """Counts the clipped matches, guessed n-grams and true n-grams, by row and order up to 4.

    Rows are tokens above 0, then zeros.
    """

    def equal(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a[:, :, None] == b[:, None, :]) & (a[:, :, None] > 0)

    with_truth, with_itself, counts = equal(guess, truth), equal(guess, guess), []
    for skipped in range(_BLEU_ORDER):
        own, true = (m.astype(jnp.float32).sum(-1) for m in (with_itself, with_truth))
        # An n-gram that occurs `own` times shares its clipped count among its occurrences.
        matches = (jnp.minimum(true, own) / jnp.maximum(own, 1)).sum(-1)
        lengths = ((x > 0).astype(jnp.float32).sum(-1) for x in (own, truth[:, skipped:]))
        counts.append([matches, *lengths])
        with_truth, with_itself = (m[:, :-1, :-1] & m[:, 1:, 1:] for m in (with_truth, with_itself))
    return jnp.array(counts).transpose(2, 0, 1)


def bleu(counts: np.ndarray) -> float:
    """Returns corpus BLEU from 0 to 100 (Papineni et al. 2002), from summed `ngram_counts`."""
    matches, guessed, true = np.asarray(counts, float).T
    if not matches.all():
        return 0.0
    return float(100 * np.exp(np.log(matches / guessed).mean() + min(1 - true[0] / guessed[0], 0)))


def edit_distance(guess: list[int], truth: list[int]) -> int:
    """Returns the Levenshtein distance between two sequences."""
    row = list(range(len(truth) + 1))
    for i, token in enumerate(guess, 1):
        above, row = row, [i]
        for j, wanted in enumerate(truth):
            row.append(min(above[j] + (token != wanted), above[j + 1] + 1, row[j] + 1))
    return row[-1]
