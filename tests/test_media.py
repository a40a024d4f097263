"""Images and recordings: how they come, their limits, OpenAI's routes, and jobs on a folder."""

import csv
import io
import json
import random
import shutil
import struct
import wave
import zlib
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from conftest import NOTICES, plimsoll, refusal, shared
from huggingface_hub import InferenceClient
from PIL import Image
from recorded import FILES, REAL, RECORDED, assert_close, encoded, recordings_of, transcribe

VIT, WHISPER = RECORDED / "vit-4", RECORDED / "whisper-4"
BOAT = recordings_of(VIT)["cases"][0]["response"]
TEA = recordings_of(WHISPER)["cases"][0]["response"]
HEARD = recordings_of(REAL / "openai--whisper-tiny.json")
OPUS = ["tea.opus", "tea.webm", "tea.mp4"]
SHIP = HEARD["cases"][0]["response"]["text"].strip()


@pytest.fixture(scope="module")
def vit():
    yield from shared("--model", VIT, "--max-image-pixels", 9_000_000)


@pytest.fixture(scope="module")
def whisper():
    yield from shared("--model", WHISPER, "--max-audio-seconds", 30)


@pytest.fixture(scope="module")
def real():
    yield from shared("--model", "openai/whisper-tiny")


def read(name):
    return (FILES / name).read_bytes()


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def silence(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(int(16_000 * seconds)))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["image/png", "image/x-image", "application/x-image", None])
def test_an_image_can_be_the_body(vit, kind):
    assert_close(vit.send(read("boat.png"), kind).json(), BOAT, 1e-4)


@pytest.mark.parametrize("kind", ["audio/wave", "audio/x-audio", "application/octet-stream"])
def test_a_recording_can_be_the_body(whisper, kind):
    assert whisper.send(read("tea.wav"), kind).json() == TEA


def test_base64_may_be_a_data_url_or_have_lines_and_a_list_gives_a_list(vit):
    text = encoded("boat.png")
    lines = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    found = vit.answer("/invocations", [text.rstrip("="), lines, f"data:image/png;base64,{text}"])
    assert_close(found, [BOAT] * 3, 1e-4)


def test_a_request_reads_no_path_and_fetches_nothing_unless_it_is_allowed(vit, serve):
    path = str(FILES / "boat.png")
    assert "--allow-input-paths" in refusal(vit.post("/invocations", {"inputs": path}), 400)
    assert "does not fetch" in refusal(vit.post("/invocations", {"inputs": vit.url}), 400)
    server = serve("--model", VIT, "--dtype", "float32", "--allow-input-paths")
    assert_close(server.answer("/invocations", path), BOAT, 1e-4)
    assert server.post("/invocations", {"inputs": "/dev/zero"}).status_code == 400


def test_an_image_past_the_limit_is_refused_from_its_header(vit):
    png = bytearray(read("boat.png"))
    png[16:24] = struct.pack(">II", 50_000, 40_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    message = refusal(vit.send(bytes(png), "image/png"), 400)
    assert "at most 9000000 pixels. Given: 50000 by 40000" in message
    assert "--max-image-pixels" in message


def test_a_recording_past_the_limit_is_refused_whether_or_not_its_header_says(whisper):
    message = refusal(whisper.send(silence(31), "audio/wav"), 400)
    assert "at most 30 seconds. Given: 31.0" in message and "--max-audio-seconds" in message
    for seconds, status in [(31, 400), (3, 200)]:
        piped = bytearray(silence(seconds))
        piped[4:8] = piped[40:44] = b"\xff" * 4
        assert whisper.send(bytes(piped), "audio/wav").status_code == status


def test_what_is_no_image_or_recording_is_named(vit, whisper):
    assert "JPEG, PNG, WebP" in refusal(vit.send(read("tea.wav"), "image/png"), 400)
    assert "WAV, FLAC, MP3" in refusal(whisper.send(read("boat.png"), "audio/wav"), 400)
    assert "no samples" in refusal(whisper.send(silence(0), "audio/wav"), 400)
    for name in ["boat.jpg", "progressive.jpg", "boat.png", "boat.webp"]:
        half = read(name)[: len(read(name)) // 2]
        assert "cannot be decoded" in refusal(vit.send(half, "image/jpeg"), 400), name


def test_speech_that_is_lost_to_damage_or_a_cut_has_a_notice(serve):
    whisper = serve("--model", WHISPER)

    def notices(file):
        response = whisper.send(bytes(file), "audio/x-audio")
        assert response.status_code == 200, response.text
        return response.headers.get(NOTICES, "")

    for name in ["ship.wav", "ship.flac", "ship.mp3", "ship.m4a", "harbour.ogg", *OPUS]:
        assert notices(read(name)) == "", name
    assert notices(read("ship.ogg") * 2) == ""

    # One wrong byte fails the checksum of a whole page.
    flipped = bytearray(read("harbour.ogg"))
    flipped[len(flipped) // 2] ^= 0xFF
    assert "seconds were heard: it is damaged" in notices(flipped)
    whole = silence(4)
    assert "only 2.0 of the recording's 4.0 seconds" in notices(whole[: len(whole) // 2])
    assert "cut short" in refusal(whisper.send(read("tea.mp4")[:1200], "audio/mp4"), 400)


def test_a_damaged_file_fails_alone(vit, whisper):
    dice = random.Random(0)

    def damaged(name):
        file = bytearray(read(name))
        for _ in range(dice.choice([1, 3, 30])):
            file[dice.randrange(dice.choice([60, 600, len(file)]))] = dice.randrange(256)
        return bytes(file)

    for server, sound, names in [
        (vit, "boat.png", ["boat.jpg", "progressive.jpg", "cmyk.jpg", "alpha.png", "boat.webp"]),
        (whisper, "tea.wav", ["tea.wav", "ship.flac", "ship.mp3", "ship.ogg", "ship.m4a"]),
        (whisper, "tea.wav", OPUS),
    ]:
        usual = server.send(read(sound), "audio/x-audio").content
        files = [file for name in names * 4 for file in [damaged(name), read(sound)]]
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(server.send, files, ["audio/x-audio"] * len(files)))
        assert {it.status_code for it in answers[::2]} <= {200, 400}
        assert {it.content for it in answers[1::2]} == {usual}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {"progressive": True, "subsampling": 0}), ("PNG", {"compress_level": 1})],
)
def test_the_largest_image_is_decoded_within_the_plan(vit, kind, options):
    colour = (200, 30, 90)
    [small, large] = (
        vit.send(saved(Image.new("RGB", (side, side), colour), kind, **options), "image/x-image")
        for side in [30, 3000]
    )
    assert large.status_code == 200 and large.json() == small.json()
    processes = [psutil.Process(vit.process.pid)]
    processes += processes[0].children(recursive=True)
    lines = [line for it in processes for line in open(f"/proc/{it.pid}/status")]  # noqa: SIM115
    peak = sum(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    assert peak < vit.get("/info").json()["plan"]["host"]["planned_bytes"]


def test_parameters_of_speech_work_or_say_that_they_do_not(whisper):
    def send(**parameters):
        return whisper.post(
            "/invocations", {"inputs": encoded("tea.wav"), "parameters": parameters}
        )

    assert "de, en, zh" in refusal(send(language="french"), 400)
    assert "transcribe, translate" in refusal(send(generate_kwargs={"task": "sing"}), 400)
    assert "times of words" in refusal(send(return_timestamps="word"), 400)
    assert "Did you mean `language`?" in refusal(send(languge="de"), 400)
    assert "`chunk_length_s` was ignored" in send(chunk_length_s=30).headers[NOTICES]
    sampled = [send(temperature=1.5, seed=seed).json() for seed in [1, 1, 2]]
    assert sampled[0] == sampled[1] != sampled[2]
    # No window is likely enough, so each is heard at the second temperature too, or is silence.
    assert send(temperature=[0, 1.5], logprob_threshold=0, seed=1).json() != TEA
    assert send(logprob_threshold=0, no_speech_threshold=0).json() == {"text": ""}
    assert "takes no prompt" in refusal(whisper.post("/generate", {"inputs": "a"}), 422)


def test_openais_client_gets_each_format(real):
    audio = openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused").audio

    def create(name="ship.mp3", **fields):
        return audio.transcriptions.create(model="whisper-1", file=FILES / name, **fields)

    assert create("ship.flac").text == SHIP
    assert create("ship.flac", response_format="text") == SHIP + "\n"
    verbose = create("hafen.ogg", response_format="verbose_json")
    [segment] = verbose.segments
    assert verbose.language == "german" and segment.end <= verbose.duration + 1
    assert segment.no_speech_prob < 0.5 and -2 < segment.avg_logprob < 0
    times = f"00:00:00,000 --> 00:00:{segment.end:06.3f}".replace(".", ",")
    assert create("hafen.ogg", response_format="srt") == f"1\n{times}\n{verbose.text}\n\n"
    vtt = create("hafen.ogg", response_format="vtt")
    assert vtt == f"WEBVTT\n\n{times.replace(',', '.')}\n{verbose.text}\n\n"
    *deltas, done = create("harbour.ogg", stream=True)
    assert len(deltas) > 5 and "".join(it.delta for it in deltas) == done.text
    assert done.text == HEARD["cases"][-1]["response"]["text"].strip()
    english = audio.translations.create(model="whisper-1", file=FILES / "hafen.ogg")
    assert english.text == HEARD["cases"][-2]["response"]["text"].strip()
    with pytest.raises(openai.UnprocessableEntityError, match="must be segment"):
        create(response_format="verbose_json", timestamp_granularities=["word"])


def test_the_chunks_of_a_long_recording_have_the_times_of_its_segments(real):
    chunks = real.answer("/invocations", encoded("harbour.ogg"), return_timestamps=True)["chunks"]
    expected = [[it["start"], it["end"]] for it in HEARD["forms"][0]["segments"]]
    assert_close([it["timestamp"] for it in chunks], expected, 1e-6)


@pytest.mark.parametrize("name", ["ship.mp3", "ship.ogg"])
def test_files_that_were_joined_are_heard_to_the_end(whisper, name):
    def seconds(file):
        fields = {"response_format": "verbose_json"}
        answer = whisper.post("/v1/audio/transcriptions", files={"file": file}, data=fields)
        return answer.json()["duration"]

    assert seconds(read(name) * 3) == pytest.approx(3 * seconds(read(name)), abs=0.2)


def test_a_request_wins_over_the_operators_nested_parameters(serve):
    usual = json.dumps({"generate_kwargs": {"language": "zh", "num_beams": 2}})
    server = serve("--model", WHISPER, "--dtype", "float32", "--parameters", usual)
    found = server.answer("/invocations", encoded("tea.wav"), language="german", num_beams=3)
    assert found == recordings_of(WHISPER)["cases"][2]["response"]


def test_a_job_embeds_a_folder_of_images(tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(FILES / "boat.png", tmp_path / "in")
    flags = ["--model", RECORDED / "clip-5", "--task", "sentence-embeddings", "--dtype", "float32"]
    result = plimsoll("batch", *flags, "--input", tmp_path / "in", "--output", "-")
    expected = recordings_of(RECORDED / "clip-5")["cases"][-2]["response"]
    assert_close(json.loads(result.stdout)["output"], expected, 1e-4)


def test_a_form_that_is_wrong_is_refused(whisper, vit):
    assert "multipart/form-data" in refusal(whisper.post("/v1/audio/transcriptions", {}), 415)
    missing = whisper.post("/v1/audio/transcriptions", files={"audio": b"a"})
    assert "`file` is missing" in refusal(missing, 422)
    assert "one of json" in refusal(transcribe(whisper, "tea.wav", response_format="xml"), 422)
    assert "cannot do automatic" in refusal(transcribe(vit, "tea.wav"), 422)


def test_inference_client(vit, whisper):
    found = InferenceClient(vit.url).image_classification(FILES / "boat.png", top_k=2)
    assert_close([{"label": it.label, "score": it.score} for it in found], BOAT[:2], 1e-4)
    client = InferenceClient(whisper.url)
    assert client.automatic_speech_recognition(FILES / "tea.wav").text == TEA["text"]


def test_run_takes_a_path():
    result = plimsoll("run", "--model", WHISPER, "--dtype", "float32", FILES / "tea.wav")
    assert result.stdout == TEA["text"].strip() + "\n", result.stderr


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_job_takes_a_folder_and_a_bad_file_fails_alone(tmp_path, vit, is_remote):
    (tmp_path / "in/more").mkdir(parents=True)
    for name in ["README.PNG", "more/b é.png", ".hidden.png"]:
        shutil.copy(FILES / "boat.png", tmp_path / "in" / name)
    (tmp_path / "in/broken.jpg").write_text("no image")
    (tmp_path / "in/labels.csv").write_text("text\na\n")
    where = ["--url", vit.url, "--task", "image-classification"]
    where = where if is_remote else ["--model", VIT, "--dtype", "float32"]
    result = plimsoll("batch", *where, "--input", tmp_path / "in", "--output", tmp_path / "o.jsonl")
    assert "labels.csv is skipped" in result.stderr and result.returncode == 4, result.stderr
    first, broken, last = map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())
    assert [it["id"] for it in [first, broken, last]] == [
        "README.PNG",
        "broken.jpg",
        "more/b é.png",
    ]
    assert "no image in a known format" in broken["error"]["message"]
    assert_close([first["output"], last["output"]], [BOAT] * 2, 1e-4)


def test_a_job_writes_transcripts_as_a_table(tmp_path):
    shutil.copy(FILES / "tea.wav", tmp_path / "tea.wav")
    flags = ["--model", WHISPER, "--dtype", "float32", "--input", tmp_path / "tea.wav"]
    result = plimsoll("batch", *flags, "--output", tmp_path / "out.csv")
    assert result.returncode == 0, result.stderr
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert row["id"].endswith("tea.wav") and TEA["text"] in row.values()


@pytest.mark.parametrize("name", ["whisper-5", "clip-5", "vit-features-4", "qwen3-ranker-5"])
def test_a_packed_model_passes_its_check_and_answers(name, tmp_path):
    archive = tmp_path / "model.tar.gz"
    packed = plimsoll("pack", "--model", RECORDED / name, "--output", archive)
    assert packed.returncode == 0, packed.stderr
    report = json.loads(plimsoll("check", "--model", archive, "--memory", "2GiB", "--json").stdout)
    assert (report["ok"], report["serving"]["mode"], report["notes"]) == (True, "native", [])
    case = recordings_of(RECORDED / name)["cases"][0]
    inputs, parameters = case["request"].values()
    text = FILES / inputs[1:] if isinstance(inputs, str) else json.dumps(inputs)
    flags = ["--dtype", "float32", "--json", "--parameters", json.dumps(parameters)]
    result = plimsoll("run", "--model", archive, *flags, text)
    assert result.returncode == 0, result.stderr
    assert_close(json.loads(result.stdout), case["response"], 1e-4)


def test_one_of_several_models_transcribes_a_form(serve, tmp_path):
    (tmp_path / "m.toml").write_text(f'[ear]\nmodel = "{WHISPER}"\n[eye]\nmodel = "{VIT}"\n')
    server = serve("--models", tmp_path / "m.toml", "--dtype", "float32")
    for fields in [{}, {"model": "ear"}]:
        assert transcribe(server, "tea.wav", **fields).json()["text"] == TEA["text"].strip()
    seen = server.post("/invocations", {"model": "eye", "inputs": encoded("boat.png")})
    assert_close(seen.json(), BOAT, 1e-4)


def test_a_workload_counts_a_window_as_the_rows_that_it_has():
    flags = ["--model", WHISPER, "--instance", "ml.c6i.xlarge", "--records", 1000, "--json"]
    planned = plimsoll("plan", *flags, "--input-tokens", 100, "--output-tokens", 10)
    assert json.loads(planned.stdout)["fits"], planned.stderr
    short = plimsoll("plan", *flags, "--input-tokens", 9, "--output-tokens", 10)
    assert short.returncode == 2 and "a recording is 100" in short.stderr
