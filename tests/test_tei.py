"""TEI's routes, errors and variables, vLLM's ranking, and the clients that are written for them."""

import json
import math

import pytest
from conftest import ROOT, plimsoll, shared
from huggingface_hub import InferenceClient
from recorded import RECORDED, assert_close, recordings_of

EMBEDDER = RECORDED / "embedding-gemma-5"
RANKER = RECORDED / "qwen3-ranker-5"
CLASSIFIER = RECORDED / "electra-4"
SPLADE = RECORDED / "splade-5"
TINY_RANKER = ROOT / "tests/fixtures/tasks/bert-ranker"


def recorded(folder, task, **parameters):
    """The reference's answer to each text that was sent with these parameters."""
    cases = [it for it in recordings_of(folder)["cases"] if it["task"] == task]
    cases = [it for it in cases if it["request"]["parameters"] == parameters]
    return [(it["request"]["inputs"], it["response"]) for it in cases]


PLAIN = recorded(EMBEDDER, "sentence-embeddings")
TEXTS, VECTORS = [text for text, _ in PLAIN], [it["embeddings"] for _, it in PLAIN]
QUERIES = [
    it["embeddings"] for _, it in recorded(EMBEDDER, "sentence-embeddings", prompt_name="query")
]
PAIRS = recorded(RANKER, "sentence-ranking")
QUERY, DOCUMENTS = PAIRS[0][0][0], [pair[1] for pair, _ in PAIRS]
RANKS = sorted(enumerate(it["scores"] for _, it in PAIRS), key=lambda it: -it[1])
LABELS = recorded(CLASSIFIER, "text-classification", top_k=None)


@pytest.fixture(scope="module")
def embedder():
    yield from shared("--model", EMBEDDER)


@pytest.fixture(scope="module")
def ranker():
    yield from shared("--model-id", RANKER, "--compat", "tei")


@pytest.fixture(scope="module")
def classifier():
    yield from shared("--model", CLASSIFIER, "--compat", "tei", "--task", "text-classification")


def ask(server, route, **body):
    response = server.post(route, body)
    assert response.status_code == 200, response.text
    return response.json()


def error(server, route, **body):
    response = server.post(route, body)
    return response.status_code, response.json()["error_type"], response.json()["error"]


def unit(vector):
    return [it / math.hypot(*vector) for it in vector]


def cosine(a, b):
    return sum(x * y for x, y in zip(unit(a), unit(b), strict=True))


def near(found, expected):
    assert_close(found, expected, 1e-4)


def test_embed_gives_a_list_even_for_one_text(embedder):
    near(ask(embedder, "/embed", inputs=TEXTS), VECTORS)
    near(ask(embedder, "/embed", inputs=TEXTS[0]), VECTORS[:1])
    near(ask(embedder, "/embed", inputs=TEXTS, prompt_name="query"), QUERIES)
    near(ask(embedder, "/embed", inputs=TEXTS[0], dimensions=5), [unit(VECTORS[0][:5])])
    [raw] = ask(embedder, "/embed", inputs=TEXTS[0], normalize=False)
    assert abs(math.hypot(*raw) - 1) > 0.01
    near(unit(raw), VECTORS[0])
    near(ask(embedder, "/embeddings", input=TEXTS[0])["data"][0]["embedding"], VECTORS[0])


def test_texts_become_tokens_and_those_embed_and_decode_as_the_texts(embedder):
    [tokens] = ask(embedder, "/tokenize", inputs=TEXTS[0])
    assert all(TEXTS[0][it["start"] : it["stop"]] == it["text"] for it in tokens)
    ids = [it["id"] for it in tokens]
    near(ask(embedder, "/embed", inputs=ids), VECTORS[:1])
    near(ask(embedder, "/embed", inputs=[ids, TEXTS[1]]), VECTORS[:2])
    assert ask(embedder, "/decode", ids=ids) == [TEXTS[0]]
    assert ask(embedder, "/decode", ids=[ids, ids]) == [TEXTS[0]] * 2
    assert error(embedder, "/embed", inputs=[10**6])[:2] == (422, "Validation")


def test_a_long_input_is_cut_at_either_end_or_refused(embedder):
    ids = list(range(10, 110))
    near(ask(embedder, "/embed", inputs=ids), ask(embedder, "/embed", inputs=ids[:64]))
    left = ask(embedder, "/embed", inputs=ids, truncation_direction="Left")
    near(left, ask(embedder, "/embed", inputs=ids[-64:]))
    status, kind, message = error(embedder, "/embed", inputs=ids, truncate=False)
    assert (status, kind) == (422, "Validation")
    assert "at most 64 tokens. Given: 100" in message and "`truncate`" in message


def test_errors_have_teis_types(embedder, ranker):
    assert error(embedder, "/embed", inputs=[])[:2] == (400, "Empty")
    assert error(embedder, "/embed", inputs="")[:2] == (422, "Validation")
    assert error(embedder, "/rerank", query="a", texts=["b"])[:2] == (424, "Backend")
    assert error(embedder, "/embed_sparse", inputs="a")[:2] == (424, "Backend")
    assert "query, document, passage" in error(embedder, "/embed", inputs="a", prompt_name="x")[2]
    assert "from 1 to 12" in error(embedder, "/embed", inputs="a", dimensions=13)[2]
    assert error(ranker, "/", query="a", texts=[])[:2] == (400, "Empty")
    status, kind, message = error(ranker, "/invocations", query="a", texts=["b"] * 33)
    assert (status, kind) == (422, "Validation") and "33 > maximum allowed batch size 32" in message


@pytest.mark.parametrize("route", ["/rerank", "/", "/invocations"])
def test_rerank(ranker, route):
    found = ask(ranker, route, query=QUERY, texts=DOCUMENTS, return_text=True)
    near(found, [{"index": at, "score": score, "text": DOCUMENTS[at]} for at, score in RANKS])
    [raw, *_] = ask(ranker, route, query=QUERY, texts=DOCUMENTS, raw_scores=True)
    near(1 / (1 + math.exp(-raw["score"])), RANKS[0][1])


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_vllms_rerank(ranker, route):
    found = ask(ranker, route, model="any", query=QUERY, documents=DOCUMENTS, top_n=2)
    expected = [
        {"index": at, "document": {"text": DOCUMENTS[at]}, "relevance_score": score}
        for at, score in RANKS[:2]
    ]
    near(found["results"], expected)
    assert found["usage"]["total_tokens"] > 0


def test_predict_takes_two_texts_for_a_pair(classifier):
    (text, labels), (pair, of_pair) = LABELS[0], LABELS[-1]
    pair = [pair["text"], pair["text_pair"]]
    near(ask(classifier, "/predict", inputs=text), labels)
    near(ask(classifier, "/invocations", inputs=pair), of_pair)
    near(ask(classifier, "/predict", inputs=[[text], pair]), [labels, of_pair])
    high, low = (it["score"] for it in ask(classifier, "/predict", inputs=text, raw_scores=True))
    near(1 / (1 + math.exp(low - high)), labels[0]["score"])
    assert error(classifier, "/predict", inputs=["a", "b", "c"])[:2] == (422, "Validation")
    assert classifier.get("/info").json()["model_type"]["classifier"]["id2label"]["1"] == "B-PER"


def test_a_bert_with_no_pooling_file_gives_its_first_token_unless_a_variable_says(serve):
    [(text, [rows])] = recorded(CLASSIFIER, "feature-extraction")
    server = serve("--model", CLASSIFIER, "--compat", "tei")
    near(ask(server, "/embed_all", inputs=text), [rows])
    near(ask(server, "/", inputs=text), [unit(rows[0])])
    near(ask(server, "/v1/embeddings", input=text)["data"][0]["embedding"], unit(rows[0]))
    assert server.get("/info").json()["model_type"] == {"embedding": {"pooling": "cls"}}
    variables = {"POOLING": "mean", "DEFAULT_PROMPT": text[:9], "AUTO_TRUNCATE": "false"}
    server = serve("--model", CLASSIFIER, "--compat", "tei", MAX_BATCH_REQUESTS=3, **variables)
    near(ask(server, "/", inputs=text[9:]), [unit([sum(it) for it in zip(*rows, strict=True)])])
    assert error(server, "/embed", inputs=text * 99)[0] == 422
    assert server.get("/info").json()["max_batch_requests"] == 3


def test_sparse_embeddings(serve):
    server = serve("--model", SPLADE, "--compat", "tei", POOLING="splade")
    texts, answers = zip(*recorded(SPLADE, "sparse-embeddings"), strict=True)
    for route in ["/embed_sparse", "/invocations"]:
        near(ask(server, route, inputs=texts), [it["embeddings"] for it in answers])


def test_a_default_prompt_is_chosen_by_its_name():
    result = plimsoll("run", "--model", EMBEDDER, TEXTS[0], DEFAULT_PROMPT_NAME="query")
    near(json.loads(result.stdout)["embeddings"], QUERIES[0])
    result = plimsoll("run", "--model", EMBEDDER, "a", DEFAULT_PROMPT_NAME="nothing")
    assert result.returncode == 2 and "--default-prompt-name must be one of" in result.stderr


def test_a_classifier_of_one_label_ranks_whatever_its_task(serve):
    server = serve("--model", TINY_RANKER)
    score = server.answer("/invocations", {"text": "a sea", "text_pair": "tea"})["score"]
    near(ask(server, "/rerank", query="a sea", texts=["tea"]), [{"index": 0, "score": score}])


def test_inference_client(embedder, classifier):
    client = InferenceClient(embedder.url)
    near(client.feature_extraction(TEXTS[0], prompt_name="query").tolist(), QUERIES[:1])
    expected = [cosine(VECTORS[0], it) for it in VECTORS[1:]]
    near(client.sentence_similarity(TEXTS[0], TEXTS[1:]), expected)
    inputs = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
    near(ask(embedder, "/similarity", inputs=inputs, parameters={"truncate": True}), expected)
    text, labels = LABELS[0]
    found = InferenceClient(classifier.url).text_classification(text)
    near([{"label": it.label, "score": it.score} for it in found], labels)


def test_inference_clients_zero_shot_in_both_of_its_versions(serve):
    model = ROOT / "tests/fixtures/tasks/bart-nli"
    server = serve("--model", model, "--task", "zero-shot-classification")
    usual = server.answer("/invocations", "the sea", candidate_labels=["a", "b"])
    expected = [
        {"label": a, "score": b} for a, b in zip(usual["labels"], usual["scores"], strict=True)
    ]
    found = InferenceClient(server.url).zero_shot_classification("the sea", ["a", "b"])
    assert [{"label": it.label, "score": it.score} for it in found] == expected
    body = {"inputs": "the sea", "parameters": {"candidate_labels": ["a", "b"]}}
    assert server.post("/", body, headers={"User-Agent": "hf_hub/1.0.0"}).json() == expected


def test_langchain(embedder):
    from langchain_huggingface import HuggingFaceEndpointEmbeddings

    embeddings = HuggingFaceEndpointEmbeddings(model="local/model")
    # The class takes no address itself.
    embeddings.client = InferenceClient(embedder.url)
    near(embeddings.embed_documents(TEXTS[:2]), VECTORS[:2])
    near(embeddings.embed_query(TEXTS[1]), VECTORS[1])


def test_llama_index(embedder, ranker):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    embeddings = TextEmbeddingsInference(model_name="any", base_url=embedder.url)
    near(embeddings.get_text_embedding_batch(TEXTS[:2]), VECTORS[:2])
    nodes = [NodeWithScore(node=TextNode(text=it)) for it in DOCUMENTS]
    best = TextEmbeddingInference(top_n=2, base_url=ranker.url).postprocess_nodes(
        nodes, query_str=QUERY
    )
    near([[it.text, it.score] for it in best], [[DOCUMENTS[at], score] for at, score in RANKS[:2]])
