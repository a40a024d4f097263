"""`plimsoll batch` against moto's S3, on the loopback interface."""

import gzip
import json
import threading

import pytest
from batching import (
    SLOW_JOB,
    TINY_JOB,
    batch,
    cause,
    prompts,
    running,
    while_crawling,
    while_running,
)
from buckets import Bucket, Quiet
from conftest import plimsoll
from moto.server import create_backend_app
from werkzeug.serving import make_server


class S3(Bucket):
    def saved(self):
        has_begun = "out.progress" in self.names()
        return json.loads(self.text("out.progress"))["totals"]["records"] if has_begun else 0

    def batch(self, source, *flags, **options):
        return batch(source, self.url("out"), *TINY_JOB, *flags, **options, **self.variables)


@pytest.fixture
def s3():
    with S3() as s3:
        yield s3


def clean(texts):
    return batch("-", "-", *TINY_JOB, stdin="\n".join(texts)).stdout


def test_a_listing_of_over_a_thousand_keys(s3):
    from moto.s3.models import s3_backends

    texts = prompts(1010)
    backend = s3_backends["123456789012"]["aws"]
    for number, text in enumerate(texts):
        backend.put_object(s3.bucket.name, f"in/{number:04} é+.txt", text.encode())
    for other in ["in/", "in/_SUCCESS", "input.txt"]:
        s3.put(other, "" if other == "in/" else "not a prompt")
    s3.batch(s3.url("in"))
    assert s3.text("out") == clean(texts)
    assert [key for key in s3.names() if key.startswith("out")] == ["out", "out.progress"]


def test_a_second_run_is_kept_out(s3):
    source = s3.put("in.txt", "\n".join(prompts(100_000)))
    with running(source, s3.url("out"), *SLOW_JOB, **s3.variables) as job:
        while_running(job, lambda: "out.progress" in s3.names())
        assert "another run is writing" in cause(s3.batch(source, code=1))
        assert job.poll() is None and "out" not in s3.names()


def test_a_lost_machine_is_replaced(s3):
    texts = prompts(2500)
    source = s3.put("in.txt.gz", gzip.compress("\n".join(texts).encode()))
    with running(source, s3.url("out"), *SLOW_JOB, **s3.variables) as job:
        while_crawling(job, s3.saved)
    before = s3.saved()
    assert f"this run did {len(texts) - before} records" in s3.batch(source).stderr
    assert s3.text("out") == clean(texts)


def test_a_failed_upload_leaves_nothing_and_is_done_again(s3):
    source = s3.put("in.txt", "a\nb")
    s3.fails = lambda method, _, query: method == "PUT" and "partNumber" in query
    assert f"cannot write {s3.url('out')}" in cause(s3.batch(source, code=1))
    assert "out" not in s3.names() and not list(s3.bucket.multipart_uploads.all())
    s3.fails = lambda *_: False
    assert "this run" not in s3.batch(source).stderr
    assert s3.text("out") == clean("ab")


def test_an_object_of_another_job_or_of_nobodys_is_kept(s3):
    source = s3.put("in.txt", "a\nb")
    s3.batch(source)
    assert "2 records" in cause(s3.batch(source))
    assert "--seed has changed" in cause(s3.batch(source, "--seed", 1, code=1))
    s3.put("out", "mine")
    assert "will not be overwritten" in cause(s3.batch(source, code=1))
    assert s3.text("out") == "mine"
    s3.bucket.Object("out").delete()
    s3.batch(source, "--seed", 1)
    assert "nowhere" in cause(batch(s3.url("nowhere"), "-", *TINY_JOB, code=1, **s3.variables))


def test_shards_are_merged(s3):
    source, pattern = s3.put("in.txt", "a\nb\nc"), s3.url("part-{shard}")
    for shard in ["0/2", "1/2"]:
        batch(source, pattern, *TINY_JOB, "--shard", shard, **s3.variables)
    result = plimsoll("batch", "merge", "--output", s3.url("out"), pattern, **s3.variables)
    assert result.returncode == 0, result.stderr
    assert s3.text("out") == clean("abc")


def test_a_profile_may_assume_a_role(s3, tmp_path):
    sts = make_server("127.0.0.1", 0, create_backend_app("sts"), request_handler=Quiet)
    threading.Thread(target=sts.serve_forever, args=[0.01], daemon=True).start()
    (tmp_path / "config").write_text(
        "[profile base]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"
        "[profile work]\nrole_arn = arn:aws:iam::123456789012:role/work\nsource_profile = base\n"
    )
    variables = {name: value for name, value in s3.variables.items() if "ACCESS_KEY" not in name}
    variables |= {"AWS_CONFIG_FILE": tmp_path / "config", "AWS_PROFILE": "work"}
    variables |= {"AWS_ENDPOINT_URL_STS": f"http://127.0.0.1:{sts.server_port}"}
    batch(s3.put("in.txt", "a"), "-", *TINY_JOB, **variables)
    sts.shutdown()
    assert "Credential=ASIA" in s3.signature


def test_parquet_is_exported_to_a_bucket_and_overwritten_there(s3, tmp_path):
    def exported(*flags):
        batch("-", s3.url("out.parquet"), *TINY_JOB, *flags, stdin="a\nb", **s3.variables)
        batch("-", tmp_path / "out.parquet", *TINY_JOB, *flags, stdin="a\nb")
        body = s3.bucket.Object("out.parquet").get()["Body"].read()
        assert body == (tmp_path / "out.parquet").read_bytes()
        return body

    assert exported() == exported() != exported("--seed", 1, "--overwrite")
    assert s3.names() == ["out.parquet", "out.parquet.progress", "out.parquet.progress.rows"]
