"""`plimsoll plan` for a number of users, or of records."""

import json
import re

import pytest
from conftest import ROOT, TINY, plimsoll
from deploying import MODELS, last_line, previewed, variant

CONFIGS = ROOT / "tests/fixtures/configs"
LLAMA = CONFIGS / "llama-3-8b"
USERS = ["--users", 50, "--context", 8000]
RECORDS = ["--records", 50_000, "--input-tokens", 500, "--output-tokens", 100]
# Llama-3-8B's cache: 32 layers, each with keys and values of 8 heads of 128, in 16 bits.
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


def plan(model, *flags, code=0):
    result = plimsoll("plan", "--json", "--model", model, *flags)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def in_flight(plan):
    return plan["placement"]["replicas"] * plan["limits"]["max_batch_total_tokens"]


class TestPlacement:
    def test_a_lower_limit_costs_no_capacity(self):
        flags = [CONFIGS / "llama-3.1-70b", "--instance", "ml.p4d.24xlarge"]
        assert in_flight(plan(*flags, "--max-total-tokens", 8192)) >= in_flight(plan(*flags))

    def test_replicas_with_no_room_give_way_to_a_split(self):
        flags = [CONFIGS / "flan-t5-xxl", "--instance", "ml.g5.12xlarge"]
        best = max(in_flight(plan(*flags, "--num-shard", shards)) for shards in [1, 2, 4])
        assert in_flight(plan(*flags)) == best > 160_000

    def test_a_cache_that_is_asked_for_chooses_the_placement(self):
        flags = [LLAMA, "--instance", "ml.g6.12xlarge"]
        assert plan(*flags)["placement"]["replicas"] == 4
        asked = plan(*flags, "--max-batch-total-tokens", 409_600)
        assert asked["limits"]["max_batch_total_tokens"] == 409_600

    def test_so_does_the_workload(self):
        def shards(users, context):
            flags = ["--instance", "ml.g6.12xlarge", "--users", users, "--context", context]
            return plan(LLAMA, *flags)["placement"]["shards"]

        # Beside 15 GiB of weights, four L4s have 24 GiB left, and 50 such users need 49.
        assert shards(400, 256) == 1 < shards(50, 8000)


@pytest.mark.parametrize("workload", [USERS, RECORDS])
def test_each_recommendation_makes_the_same_plan_again(workload, tmp_path):
    page = tmp_path / "costs.html"
    found = plan(LLAMA, "--instance", "all", *workload, "--html", page)
    rows = found["recommendations"]
    costs = [row.get("dollars", row["dollars_per_hour"]) for row in rows]
    assert 3 <= len(rows) <= 6 and costs == sorted(costs)
    assert any("estimates" in note for note in found["notes"])
    assert any("us-east-1" in note and "2026" in note for note in found["notes"])
    for row in rows:
        again = plan(LLAMA, "--instance", row["instance"], *row["flags"])
        assert all(again[key] == row[key] for key in ["limits", "placement", "precision"])
        assert row["precision"]["quantization"] is row["precision"]["cache"] is None
        price = again["instance"]["indicative_usd_per_hour"]
        assert row["dollars_per_hour"] == pytest.approx(row["count"] * price)
        if workload is USERS:
            cache = sum(it["parts"]["cache"] for it in [again["host"], *again["devices"]])
            assert row["count"] * cache >= 50 * 8000 * TOKEN_BYTES
        else:
            seconds = 50_000 * 100 / row["estimated_tokens_per_second"]
            assert row["hours"] == pytest.approx(seconds / 3600) and row["hours"] <= 24
            assert row["dollars"] == pytest.approx(row["hours"] * row["dollars_per_hour"])

    html = page.read_text()
    assert "Cost against capacity" in html and "<script" not in html
    assert len(re.findall(r'<circle class="\w+ chosen"', html)) == len(rows)

    first = rows[0]
    flags = ["--instance", first["instance"], "--count", first["count"], *first["flags"]]
    requests, _ = previewed(plimsoll("deploy", "--model", LLAMA, *flags, "--dry-run", "--no-check"))
    assert variant(requests)["InitialInstanceCount"] == first["count"]
    variables = requests["CreateModel"]["PrimaryContainer"]["Environment"]
    there = plimsoll(
        "plan", "--json", "--model", LLAMA, "--instance", first["instance"], **variables
    )
    assert json.loads(there.stdout)["limits"] == first["limits"]


def test_a_lower_precision_is_offered_only_by_name():
    flags = ["--instance", "all", "--context", 512, "--device", "cpu", "--memory", "12GiB"]
    found = plan(LLAMA, *flags)
    assert "every row has a lower one: --quantize int8" in found["notes"][0]
    assert {row["precision"]["quantization"] for row in found["recommendations"]} == {"int8"}


def test_a_demand_that_is_not_met_has_fixes_that_meet_it():
    flags = [LLAMA, "--instance", "ml.g5.xlarge", *USERS]
    failed = plan(*flags, code=3)
    assert not failed["fits"] and failed["devices"][0]["parts"]["cache"] >= 50 * 8000 * TOKEN_BYTES
    assert {"--count", "--users", "--instance"} == {fix["flags"][0] for fix in failed["fixes"]}
    for fix in failed["fixes"]:
        assert plan(*flags, *fix["flags"])["fits"]


class TestJobs:
    def test_a_deadline_that_is_missed_has_fixes_that_meet_it(self):
        flags = [LLAMA, "--instance", "ml.g5.xlarge", *RECORDS, "--hours", 0.5]
        enough = plan(*flags)["workload"]
        assert enough["hours"] <= 0.5 and enough["count"] > 1
        flags += ["--count", enough["count"] - 1]
        failed = plan(*flags, code=3)
        assert "hours, and --hours is 0.5" in failed["workload"]["summary"]
        assert {"--count", "--hours"} <= {fix["flags"][0] for fix in failed["fixes"]}
        for fix in failed["fixes"]:
            assert plan(*flags, *fix["flags"])["workload"]["hours"] <= (
                float(fix["flags"][1]) if fix["flags"][0] == "--hours" else 0.5
            )

    @pytest.mark.parametrize("where", [[], ["--instance", "ml.m5.xlarge"], ["--instance", "all"]])
    def test_one_that_no_fleet_meets(self, where):
        job = ["--records", 10**12, "--input-tokens", 50, "--output-tokens", 10, "--hours", 0.01]
        result = plimsoll("plan", "--model", TINY, *where, *job)
        assert result.returncode == 3 and "--hours" in last_line(result)

    def test_every_row_ends_in_time_on_a_count_that_a_job_may_have(self):
        rows = plan(LLAMA, "--instance", "all", *RECORDS, "--hours", 0.1)["recommendations"]
        assert rows and all(row["hours"] <= 0.1 and row["count"] <= 100 for row in rows)
        late = plan(LLAMA, "--instance", "ml.g5.xlarge", *RECORDS, "--hours", 0.01, code=3)
        assert late["workload"]["count"] == 100
        assert "--count" not in {fix["flags"][0] for fix in late["fixes"]}
        result = plimsoll("plan", "--model", LLAMA, "--instance", "all", *RECORDS, "--count", 101)
        assert result.returncode == 2 and "at most 100" in result.stderr

    def test_a_model_over_the_volume_gets_only_types_with_a_disk(self):
        model = CONFIGS / "flan-t5-xxl"
        found = plan(model, "--instance", "all", *RECORDS)
        assert any("no disk of their own" in note for note in found["notes"])
        job = ["--input", "s3://a/b.jsonl", "--output", "s3://a/c", "--dry-run", "--no-check"]
        assert found["recommendations"]
        for row in found["recommendations"]:
            flags = ["--instance", row["instance"], "--count", row["count"], *row["flags"]]
            result = plimsoll("deploy", "--model", model, *flags, *job)
            assert result.returncode == 0, result.stderr
        refused = plan(model, "--instance", "ml.m5.24xlarge", *RECORDS, code=3)
        assert "volume has 30 GB" in refused["workload"]["summary"] and refused["fixes"]


@pytest.mark.parametrize(
    "setting",
    [
        ["--payload-limit", "200MiB"],
        ["--max-queued-requests", 4000],
        ["--max-connections", 9000],
        ["--validation-workers", 16],
        ["--helper-memory", "200MiB"],
        ["--disable-grammar-support"],
    ],
)
def test_a_row_has_each_setting_that_its_plan_depends_on(setting):
    instance = [LLAMA, "--instance", "ml.g6e.xlarge"]
    given = plan(*instance, "--context", 512, *setting)
    again = plan(*instance, *given["workload"]["flags"])
    assert (again["limits"], again["host"]) == (given["limits"], given["host"])
    assert given["host"] != plan(*instance, "--context", 512)["host"]


@pytest.mark.parametrize(("users", "count", "full"), [(1, 8, 1), (5, 4, 2.5), (8, 4, 4)])
def test_idle_places_add_no_speed(users, count, full):
    flags = [LLAMA, "--instance", "ml.g6e.xlarge", "--context", 512]
    fleet = plan(*flags, "--users", users, "--count", count)["workload"]
    one = plan(*flags, "--users", fleet["requests_at_once"])["workload"]
    for key in ["estimated_tokens_per_second", "estimated_prompt_tokens_per_second"]:
        assert fleet[key] == pytest.approx(full * one[key])


def test_nor_do_idle_instances_shorten_a_job():
    flags = [LLAMA, "--instance", "ml.g5.xlarge", *RECORDS, "--records", 1]
    assert len({plan(*flags, "--count", it)["workload"]["hours"] for it in [1, 8]}) == 1


def test_a_cpu_has_estimates_for_prompts_and_decoding():
    small, large = (plan(LLAMA, "--instance", f"ml.m7i.{it}") for it in ["2xlarge", "8xlarge"])
    for key in ["estimated_tokens_per_second", "estimated_prompt_tokens_per_second"]:
        assert 0 < small[key] < large[key]
    text = plimsoll("plan", "--model", LLAMA, "--instance", "ml.m7i.8xlarge", *RECORDS).stdout
    assert re.search(r"Estimate for the job: [\d.]+ hours, and about \$", text)


def test_the_server_holds_the_users_that_were_planned(serve):
    flags = ["--memory", "2GiB"]
    planned = plan(TINY, *flags, "--users", 200, "--context", 96)
    limits = (
        serve("--model", TINY, *flags, *planned["workload"]["flags"])
        .get("/info")
        .json()["plan"]["limits"]
    )
    assert limits == planned["limits"] and limits["max_batch_total_tokens"] >= 200 * 96
    assert limits["max_concurrent_requests"] >= 200 <= limits["max_batch_size"]


def test_the_table_has_botocores_gpu_and_graviton_types():
    offered, for_jobs = (
        set(MODELS["sagemaker"].shape_for(f"{kind}InstanceType").enum)
        for kind in ["ProductionVariant", "Transform"]
    )
    ours = [entry["instance"] for entry in plan(TINY, "--instance", "all")["instances"]]
    # p2's K80 is older than any GPU that the kernels support.
    wanted = {name for name in offered if re.match(r"ml\.(g|p[^2]|[cmr]\dg)", name)}
    assert wanted <= {it["name"] for it in ours} <= offered
    assert all(it["batch_transform"] == (it["name"] in for_jobs) for it in ours)
