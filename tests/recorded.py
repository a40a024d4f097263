"""Plays the cases that tools/reference recorded for a model, alone and then all at once."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, Server

FILES = ROOT / "tests/fixtures/files"
RECORDED = ROOT / "tests/fixtures/recorded"
TINY = sorted(RECORDED.iterdir())
REAL = ROOT / "tests/cases/recorded"


def recordings_of(path):
    return json.loads((path / "recorded.json" if path.is_dir() else path).read_text())


def encoded(name):
    return base64.b64encode((FILES / name).read_bytes()).decode()


def with_files(value):
    if isinstance(value, dict):
        return {key: with_files(item) for key, item in value.items()}
    return encoded(value[1:]) if isinstance(value, str) and value.startswith("@") else value


def assert_close(found, expected, tolerance, place=""):
    if isinstance(expected, dict):
        assert set(found) == set(expected), place
        for key in expected:
            assert_close(found[key], expected[key], tolerance, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{place}: {found}"
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, tolerance, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=tolerance), place
    else:
        assert found == expected, place


def check_model(model, recorded, *flags, tolerance=1e-4, has_forms=False, most=None):
    for task in dict.fromkeys(case["task"] for case in recorded["cases"]):
        cases = [case for case in recorded["cases"] if case["task"] == task][:most]
        settings = ["--model", model, "--task", task, "--dtype", "float32", "--fallback", "never"]
        with Server(*settings, *flags) as server:
            server.ready()

            def send(case, server=server):
                response = server.post("/invocations", with_files(case["request"]))
                assert response.status_code == 200, response.text
                return response

            alone = [send(case) for case in cases]
            for case, response in zip(cases, alone, strict=True):
                place = f"{task} {json.dumps(case['request'])[:200]}"
                assert_close(response.json(), case["response"], tolerance, place)
            with ThreadPoolExecutor(len(cases)) as pool:
                together = list(pool.map(send, cases))
            assert [it.content for it in together] == [it.content for it in alone]
            if has_forms:
                check_forms(server, recorded)


def transcribe(server, name, route="transcriptions", **fields):
    files = {"file": (name, (FILES / name).read_bytes())}
    return server.post(f"/v1/audio/{route}", files=files, data=fields)


def check_forms(server, recorded):
    for form in recorded["forms"]:
        fields = form["fields"] | {"response_format": "verbose_json"}
        response = transcribe(server, form["file"], **fields)
        assert response.status_code == 200, response.text
        keys = ["start", "end", "tokens"]
        segments = [{key: it[key] for key in keys} for it in response.json()["segments"]]
        assert_close(segments, form["segments"], 1e-6, f"{form['file']} {fields}")
