"""Record what transformers' pipelines answer, as the SageMaker toolkit calls them (float32, CPU).

Usage: python tools/reference/record.py CASES.jsonl > RECORDED.jsonl

A model is a Hub id, or a folder of this repository. Sentence tasks are answered by
sentence-transformers, and `conversational`, which transformers has dropped, by its `generate`.

A case is {"id", "model", "task", "request"}; a recorded file can be recorded again. This adds:
  status, response  the toolkit's HTTP status and JSON body
  token_ids         if it generates: a list for each returned sequence, without the prompt, the
                    decoder's start token or padding, and with the end token
  logprobs          without beams: the log-softmax of the processed logits at each of token_ids
  min_margin        without beams: the smallest gap between the best two of those logits. A case
                    so near a tie that rounding could decide it is dropped
  confidence        for ids that start with "confidence": what a common handler script answers
"""

import copy
import json
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import stand_ins
import torch
import transformers
from recording import MAJOR

Json = dict[str, Any]
MIN_MARGIN = 0.01
GENERATING = ("text-generation", "text2text", "summarization", "translation")


@lru_cache(maxsize=1)
def load(model: str, task: str) -> Any:
    dropped = ["conversational", "question-answering"] if MAJOR == 5 else ["conversational"]
    if task.startswith("sentence-") or task in dropped:
        return stand_ins.load(model, task)
    pipe = transformers.pipeline(task, model=model, device=-1, torch_dtype=torch.float32)
    # It loads none for a family that has no tokenizer class of its own, such as Granite MoE.
    if pipe.tokenizer is None:
        pipe.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return pipe


class Trace:
    """Stands in for a model's `generate`, and notes the tokens and how clearly each won."""

    def __init__(self, model: Any) -> None:
        self.generate = model.generate
        self.end = model.generation_config.eos_token_id
        self.token_ids: list[list[int]] = []
        self.logprobs: list[list[float]] = []
        self.margins: list[float] = []

    def __call__(self, **arguments: Any) -> Any:
        steps: list[tuple[int, Any]] = []

        def observe(ids: Any, scores: Any) -> Any:
            steps.append((ids.shape[1], scores.clone()))
            return scores

        observer = transformers.LogitsProcessorList([observe])
        output = self.generate(**arguments, logits_processor=observer)
        end = arguments.get("eos_token_id", self.end)
        ends = end if isinstance(end, list) else [end]
        prompts = 1 if arguments["input_ids"] is None else len(arguments["input_ids"])
        prompt_length, first_scores = steps[0]
        for row, padded in enumerate(output[:, prompt_length:].tolist()):
            length = next((i + 1 for i, token in enumerate(padded) if token in ends), len(padded))
            self.token_ids.append(padded[:length])
            if len(first_scores) == prompts:
                logits = torch.stack([scores[row] for _, scores in steps[:length]])
                chosen = logits.log_softmax(-1)[range(length), padded[:length]]
                self.logprobs.append([round(logprob, 6) for logprob in chosen.tolist()])
                best = logits.topk(2).values
                self.margins += (best[:, 0] - best[:, 1]).tolist()
        return output


def answer(pipe: Any, request: Json) -> Json:
    request = copy.deepcopy(request)
    try:
        parameters = request.pop("parameters", {})
        result = pipe(request.get("inputs", request), **parameters)
    except Exception as error:  # The toolkit turns every failure into this 400.
        failure = {"code": 400, "type": "InternalServerException", "message": str(error)}
        return {"status": 400, "response": failure}
    body = json.dumps(result, default=lambda tensor: tensor.tolist())
    return {"status": 200, "response": json.loads(body)}


def confidence(pipe: Any, inputs: str | list[str]) -> list[Json]:
    """Pads to 724 tokens with no mask, and multiplies each step's top probability."""
    batch = pipe.tokenizer(
        inputs, max_length=724, padding="max_length", truncation=True, return_tensors="pt"
    )
    output = pipe.model.generate(batch.input_ids, output_scores=True, return_dict_in_generate=True)
    scores = torch.stack(output.scores, dim=1).softmax(-1).max(-1).values.prod(-1).tolist()
    texts = pipe.tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    pairs = zip(scores, texts, strict=True)
    return [{"confidence_score": score, "predicted_text": text} for score, text in pairs]


def record(case: Json) -> Json:
    result = {key: case[key] for key in ("id", "model", "task", "request")}
    pipe = load(case["model"], case["task"])
    if not case["task"].startswith(GENERATING):
        return result | answer(pipe, case["request"])
    trace = Trace(pipe.model)
    with patch.object(pipe.model, "generate", trace):
        result |= answer(pipe, case["request"])
    if result["status"] == 200:
        result["token_ids"] = trace.token_ids
        if trace.margins:
            result |= {"logprobs": trace.logprobs, "min_margin": round(min(trace.margins), 6)}
    if case["id"].startswith("confidence"):
        result["confidence"] = confidence(pipe, case["request"]["inputs"])
    return result


def main(path: Path) -> None:
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            result = record(json.loads(line))
            if result.get("min_margin", MIN_MARGIN) < MIN_MARGIN:
                print(f"dropped {result['id']}: margin {result['min_margin']}", file=sys.stderr)
            else:
                print(json.dumps(result, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
