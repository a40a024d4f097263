"""Build and record tiny checkpoints for images and speech. Version 4 also records real ones.

Run it under each version of transformers, with Pillow and ffmpeg, and under 5 with torchvision.
Usage: python tools/reference/media_models.py [tiny] [real]
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from layouts import Json
from PIL import Image
from pipelines import FILES, ask, begin, case, pipeline, plain, save, tokenizer_of
from recording import MAJOR, ROOT, write
from task_models import labelled
from tokenizer_cases import BYTES
from tokenizers.pre_tokenizers import ByteLevel
from transformers.pipelines.audio_utils import ffmpeg_read

IMAGES = sorted(it.name for it in FILES.iterdir() if it.suffix in {".png", ".jpg", ".webp"})
LOSSLESS = ["boat.png", "palette.png", "alpha.png", "alpha.webp", "tall.png", "deep.png"]
LABELS = ["a sailing boat", "Tea, with milk!", "the sun"]
TOWER: Json = {
    "hidden_size": 16,
    "intermediate_size": 23,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
PATCHES: Json = TOWER | {"image_size": 12, "patch_size": 4}
CLASSES = labelled(*"abcdefg")
SPEECH = "automatic-speech-recognition"


def processor(name: str, **keys: Any) -> Any:
    return getattr(transformers, f"{name}ImageProcessor")(**keys)


def image_pipeline(task: str, model: Path | str) -> Any:
    """Version 5 would resize with torchvision, which rounds some pixels the other way."""
    answer = pipeline(task, model)
    if MAJOR == 5:
        answer.image_processor = transformers.AutoImageProcessor.from_pretrained(
            model, backend="pil"
        )
    return answer


def classified(model: Path | str, images: list[str]) -> Iterator[Json]:
    task = "image-classification"
    answer = image_pipeline(task, model)
    yield from (ask(answer, task, name) for name in images)
    yield ask(answer, task, images[0], top_k=2, function_to_apply="sigmoid")


def features(folder: Path) -> Iterator[Json]:
    task = "image-feature-extraction"
    answer = image_pipeline(task, folder)
    yield from (ask(answer, task, "boat.png", **it) for it in [{}, {"pool": True}])


def compared(model: Path | str, images: list[str]) -> Iterator[Json]:
    task = "zero-shot-image-classification"
    answer = image_pipeline(task, model)
    yield from (ask(answer, task, name, candidate_labels=LABELS) for name in images)
    yield ask(answer, task, images[0], candidate_labels=LABELS, hypothesis_template="{}")
    pixels = answer.image_processor(Image.open(FILES / images[0]), return_tensors="pt")
    padding = {"padding": "max_length"} if answer.model.config.model_type == "siglip" else {}
    tokens = answer.tokenizer(LABELS[0], return_tensors="pt", **padding)
    for inputs, found in [
        ({"image": f"@{images[0]}"}, answer.model.get_image_features(**pixels)),
        (LABELS[0], answer.model.get_text_features(**tokens)),
    ]:
        vector = getattr(found, "pooler_output", found)[0]
        yield case("sentence-embeddings", inputs, {"embeddings": vector})


def vit(name: str, model_type: str, keys: Json, images: Any, has_labels: bool) -> None:
    folder = begin(name, {})
    config = transformers.AutoConfig.for_model(model_type, **PATCHES | CLASSES | keys)
    save(folder, config, ["AutoModelForImageClassification" if has_labels else "AutoModel"])
    images.save_pretrained(folder)
    cases = classified(folder, LOSSLESS) if has_labels else features(folder)
    write(folder / "recorded.json", {"cases": list(cases)})


def clip_tokenizer(folder: Path) -> Any:
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{it}</w>" for it in letters), "th", "the</w>"]
    words += ["<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({it: id for id, it in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\nt h\nth e</w>\n")
    tokenizer = tokenizer_of(folder, "clip")
    tokenizer.save_pretrained(folder)
    return tokenizer


def two_towers(model_type: str, images: Any) -> None:
    if model_type == "clip":
        folder = begin("clip", {}, model_max_length=64)
        tokenizer = clip_tokenizer(folder)
    else:
        names = ["input_ids"] + ["attention_mask"] * (MAJOR == 5)
        folder = begin("siglip", {"spiece.model": "unigram.model"}, model_input_names=names)
        tokenizer = tokenizer_of(folder, "siglip")
    end = 2 if MAJOR == 4 else tokenizer.eos_token_id
    text = TOWER | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 64,
        "eos_token_id": end,
    }
    towers = {"text_config": text, "vision_config": PATCHES, "projection_dim": 10}
    save(folder, transformers.AutoConfig.for_model(model_type, **towers), ["AutoModel"])
    if MAJOR == 5:
        kind = transformers.CLIPProcessor if model_type == "clip" else transformers.SiglipProcessor
        kind(images, tokenizer).save_pretrained(folder)
    else:
        images.save_pretrained(folder)
    write(folder / "recorded.json", {"cases": list(compared(folder, LOSSLESS[:2]))})


def tower_classifier(model_type: str, images: Any) -> None:
    folder = begin(f"{model_type}-classifier", {})
    config = transformers.AutoConfig.for_model(model_type, vision_config=PATCHES, **CLASSES)
    save(folder, config, ["AutoModelForImageClassification"])
    images.save_pretrained(folder)
    write(folder / "recorded.json", {"cases": list(classified(folder, LOSSLESS[:1]))})


def segments(answer: Any, name: str, **options: Any) -> Json:
    """What `generate` finds in a recording of any length, for OpenAI's route."""
    samples = ffmpeg_read((FILES / name).read_bytes(), 16_000)
    is_long = len(samples) > answer.feature_extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = answer.feature_extractor(
        samples, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **whole
    )
    own = dict(options)
    if "prompt" in own:
        own["prompt_ids"] = answer.tokenizer.get_prompt_ids(own.pop("prompt"), "pt")
    found = answer.model.generate(**inputs, return_timestamps=True, return_segments=True, **own)
    kept = [
        {key: segment[key] for key in ["start", "end", "tokens"]}
        for segment in found["segments"][0]
        if answer.tokenizer.decode(segment["tokens"], skip_special_tokens=True).strip()
    ]
    return {"file": name, "fields": options, "segments": plain(kept)}


def whisper() -> None:
    """Its window is two seconds long."""
    folder = begin("whisper", BYTES)
    marks = "endoftext startoftranscript en zh de translate transcribe startofprev nospeech"
    marks = " ".join(f"<|{it}|>" for it in [*marks.split(), "notimestamps"])
    vocabulary = [it for it in json.loads((folder / "vocab.json").read_text()) if it[:2] != "<|"]
    ids = {token: id for id, token in enumerate(vocabulary + marks.split())}
    (folder / "vocab.json").write_text(json.dumps(ids))
    settings = {"additional_special_tokens": marks.split()[1:], "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer_of(folder, "whisper")
    ends = dict.fromkeys(["eos_token_id", "pad_token_id", "bos_token_id"], ids["<|endoftext|>"])
    ends["decoder_start_token_id"] = ids["<|startoftranscript|>"]
    sizes = {"d_model": 16, "num_mel_bins": 10, "max_source_positions": 100}
    for side in ["encoder", "decoder"]:
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 23}
    sizes |= {"vocab_size": len(ids) + 101, "max_target_positions": 32}
    config = transformers.WhisperConfig(**sizes, **ends, begin_suppress_tokens=None)
    save(folder, config, ["AutoModelForSpeechSeq2Seq"])
    transformers.WhisperFeatureExtractor(feature_size=10, chunk_length=2).save_pretrained(folder)
    generation = ends | {
        "lang_to_id": {it: ids[it] for it in ["<|en|>", "<|zh|>", "<|de|>"]},
        "task_to_id": {it: ids[f"<|{it}|>"] for it in ["translate", "transcribe"]},
        "forced_decoder_ids": [[1, None], [2, ids["<|transcribe|>"]]],
        "is_multilingual": True,
        "no_timestamps_token_id": ids["<|notimestamps|>"],
        "prev_sot_token_id": ids["<|startofprev|>"],
        "max_initial_timestamp_index": 10,
        "suppress_tokens": [ids[it] for it in marks.split()[1:-1]],
        "begin_suppress_tokens": [ids["<|endoftext|>"]],
        "max_length": 32,
        # Version 4 trips over the `forced_decoder_ids` of a file that is as new as itself.
        "transformers_version": transformers.__version__ if MAJOR == 5 else "4.31.0",
    }
    (folder / "generation_config.json").write_text(json.dumps(generation) + "\n")
    answer = pipeline(SPEECH, folder)
    searches: list[Json] = [
        {},
        {"num_beams": 1},
        {"num_beams": 3, "language": "german"},
        {"task": "translate", "max_new_tokens": 6, "repetition_penalty": 1.5},
    ]
    cases = [ask(answer, SPEECH, "tea.wav", generate_kwargs=it) for it in searches]
    forms: list[Json] = [{}, {"language": "de", "num_beams": 2}, {"prompt": "the sea"}]
    timed = [segments(answer, name, **it) for name in ["tea.wav", "ship.flac"] for it in forms]
    write(folder / "recorded.json", {"cases": cases, "forms": timed})


def tiny() -> None:
    square = {"size": {"height": 12, "width": 12}}
    cropped = {"size": {"shortest_edge": 14}, "crop_size": {"height": 12, "width": 12}}
    larger = {"size": {"shortest_edge": 21}, "crop_size": {"height": 20, "width": 16}}
    vit("vit", "vit", {"qkv_bias": MAJOR == 4}, processor("ViT", **square), True)
    vit("vit-features", "vit", {}, processor("ViT", **square), False)
    vit("dinov2", "dinov2", {}, processor("Bit", **cropped), True)
    gated = {"use_swiglu_ffn": MAJOR == 5}
    vit("dinov2-features", "dinov2", gated, processor("Bit", **larger), False)
    for kind, images in [
        ("clip", processor("CLIP", **cropped)),
        ("siglip", processor("Siglip", **square)),
    ]:
        two_towers(kind, images)
        if MAJOR == 4:
            tower_classifier(kind, images)
    whisper()


def real() -> None:
    def record(model: str, **groups: list[Json]) -> None:
        write(ROOT / "tests/cases/recorded" / f"{model.replace('/', '--')}.json", groups)

    answer = pipeline(SPEECH, "openai/whisper-tiny")
    cases = [ask(answer, SPEECH, f"ship.{it}") for it in ["flac", "wav", "mp3", "ogg", "m4a"]]
    cases += [
        ask(answer, SPEECH, "ship.flac", generate_kwargs={"num_beams": 3}, return_timestamps=True),
        ask(answer, SPEECH, "hafen.ogg"),
        ask(answer, SPEECH, "hafen.ogg", generate_kwargs={"task": "translate", "language": "de"}),
    ]
    # The chunks of version 4 start their clock again in each window, so the times are in `forms`.
    text = answer(str(FILES / "harbour.ogg"), return_timestamps=True)["text"]
    cases.append(case(SPEECH, "@harbour.ogg", {"text": text}))
    record("openai/whisper-tiny", cases=cases, forms=[segments(answer, "harbour.ogg")])
    model = "google/vit-base-patch16-224"
    record(model, cases=list(classified(model, IMAGES)))
    model, task = "facebook/dinov2-small", "image-feature-extraction"
    record(model, cases=[ask(pipeline(task, model), task, "boat.png", pool=True)])
    model = "google/siglip-base-patch16-224"
    record(model, cases=list(compared(model, ["boat.png", "rotated.jpg"])))
    task = "fill-mask"
    for model in ["answerdotai/ModernBERT-base", "albert/albert-base-v2"]:
        text = "The ship is loaded with coal. " * 30 + "The [MASK] gives the order to sail."
        record(model, cases=[case(task, text, pipeline(task, model)(text, top_k=2), top_k=2)])


if __name__ == "__main__":
    parts = sys.argv[1:] or ["tiny", "real"]
    with torch.no_grad():
        if "tiny" in parts:
            tiny()
        if "real" in parts and MAJOR == 4:
            real()
