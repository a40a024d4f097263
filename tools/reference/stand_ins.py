"""Tasks that transformers has no pipeline for, in the shape of a pipeline."""

from collections.abc import Callable
from functools import partial
from typing import Any

import sentence_transformers
import torch
import transformers

Json = dict[str, Any]


def embeddings(model: Any, inputs: Any) -> Json:
    return {"embeddings": model.encode(inputs)}


def similarity(model: Any, inputs: Json) -> Json:
    source, others = model.encode(inputs["source_sentence"]), model.encode(inputs["sentences"])
    return {"similarities": sentence_transformers.util.cos_sim(source, others)[0]}


def ranking(model: Any, inputs: Any) -> Any:
    if not isinstance(inputs, dict) or "query" not in inputs:
        pairs = inputs["sentences"] if isinstance(inputs, dict) else inputs
        return {"scores": model.predict(pairs)}
    shown = inputs.get("return_documents", False)
    ranked = model.rank(inputs["query"], inputs["texts"], return_documents=shown)
    return [{"index": entry.pop("corpus_id")} | entry for entry in ranked]


def question(tokenizer: Any, model: Any, inputs: Json, *, align_to_words: bool) -> Json:
    """The best span of one window, as version 4's pipeline scores it. Version 5 has none."""
    if align_to_words:
        raise NotImplementedError("align_to_words")
    texts = inputs["question"], inputs["context"]
    batch = tokenizer(*texts, return_offsets_mapping=True, return_tensors="pt")
    offsets = batch.pop("offset_mapping")[0].tolist()
    context = [at for at, text in enumerate(batch.sequence_ids()) if text == 1]
    output = model(**batch)
    # The class token takes its share of the probability, but is no answer.
    starts, ends = (
        logits[0, [0, *context]].softmax(0)[1:]
        for logits in (output.start_logits, output.end_logits)
    )
    scores = torch.outer(starts, ends).triu().tril(14)
    first, last = divmod(int(scores.argmax()), len(context))
    start, end = offsets[context[first]][0], offsets[context[last]][1]
    return {"score": scores.max(), "start": start, "end": end, "answer": texts[1][start:end]}


def conversation(pipe: Any, inputs: Json, minimum_tokens: int = 10, **parameters: Any) -> Json:
    asked = [*inputs.get("past_user_inputs", []), inputs["text"]]
    answered = inputs.get("generated_responses", [])
    turns = [text for pair in zip(asked, answered, strict=False) for text in pair] + asked[-1:]
    tokenizer = pipe.tokenizer
    if tokenizer.chat_template:
        roles = ["user", "assistant"]
        chat = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    else:
        encoded = tokenizer(turns, add_special_tokens=False).input_ids
        ids = [token for turn in encoded for token in (*turn, tokenizer.eos_token_id)]
    if "max_length" in parameters:
        ids = ids[minimum_tokens - parameters["max_length"] :]
    prompt = torch.tensor([ids])
    new = pipe.model.generate(prompt, attention_mask=torch.ones_like(prompt), **parameters)
    text = tokenizer.decode(new[0, len(ids) :], True, clean_up_tokenization_spaces=True)
    history = {"past_user_inputs": asked, "generated_responses": [*answered, text]}
    return {"generated_text": text, "conversation": history}


def load(model: str, task: str) -> Callable[..., Any]:
    if task == "conversational":
        pipe = transformers.pipeline("text-generation", model=model, torch_dtype=torch.float32)
        return partial(conversation, pipe)
    if task == "question-answering":
        reader = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
        return partial(question, transformers.AutoTokenizer.from_pretrained(model), reader)
    if task == "sentence-ranking":
        return partial(ranking, sentence_transformers.CrossEncoder(model, device="cpu"))
    answer: Callable[..., Json] = embeddings if task == "sentence-embeddings" else similarity
    return partial(answer, sentence_transformers.SentenceTransformer(model, device="cpu"))
