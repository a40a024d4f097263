"""Encoders, rankers, images and speech against the answers that transformers recorded for them."""

import pytest
from recorded import REAL, TINY, check_forms, check_model, recordings_of


@pytest.mark.parametrize("folder", TINY, ids=lambda it: it.name)
def test_a_tiny_model_answers_as_the_reference_does_alone_and_in_a_batch(folder):
    check_model(folder, recordings_of(folder))


@pytest.mark.parametrize("name", ["whisper-4", "whisper-5"])
def test_a_tiny_whisper_finds_the_reference_segments_in_a_long_recording(name, serve):
    folder = TINY[0].with_name(name)
    check_forms(serve("--model", folder, "--fallback", "never"), recordings_of(folder))


def real(model, tolerance):
    return pytest.param(model, tolerance, marks=pytest.mark.full, id=model)


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        real("openai/whisper-tiny", 1e-4),
        # Lossy images are decoded by other code than Pillow's.
        real("google/vit-base-patch16-224", 2e-3),
        real("google/siglip-base-patch16-224", 2e-3),
        real("facebook/dinov2-small", 2e-4),
        real("answerdotai/ModernBERT-base", 1e-4),
        # It is small, and holds two biases for its output matrix that differ.
        pytest.param("albert/albert-base-v2", 1e-4, id="albert/albert-base-v2"),
    ],
)
def test_a_real_model_answers_as_the_reference_does(model, tolerance):
    recorded = recordings_of(REAL / f"{model.replace('/', '--')}.json")
    check_model(model, recorded, tolerance=tolerance, has_forms="forms" in recorded)
