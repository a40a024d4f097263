"""The toolkit's three tasks for an encoder-decoder, for which transformers 5 has no pipeline."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import Refusal

# Each task's key in an answer.
KEYS = {
    "text2text-generation": "generated_text",
    "summarization": "summary_text",
    "translation": "translation_text",
}


def is_seq2seq(task: str) -> bool:
    return task.partition("_")[0] in KEYS


class Seq2Seq:
    """Takes the parameters of version 4's pipelines, and answers in their shapes."""

    def __init__(
        self, transformers: Any, task: str, folder: str, device: str, **options: Any
    ) -> None:
        trust = options["trust_remote_code"]
        self.task, self._key = task, KEYS[task.partition("_")[0]]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, **options)
        self.model.to(device)
        config = json.loads(Path(folder, "config.json").read_bytes())
        defaults = dict((config.get("task_specific_params") or {}).get(task) or {})
        self._prefix = defaults.pop("prefix", config.get("prefix")) or ""
        self.model.generation_config.update(**defaults)

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        if isinstance(inputs, str):
            return self._answer(inputs, **parameters)
        if not isinstance(inputs, list) or not all(isinstance(text, str) for text in inputs):
            raise Refusal("`inputs` must be a text or a list of texts")
        answers = [self._answer(text, **parameters) for text in inputs]
        return [answer[0] if len(answer) == 1 else answer for answer in answers]

    def _answer(
        self,
        text: str,
        /,
        truncation: Any = False,
        clean_up_tokenization_spaces: bool = False,
        return_text: bool = True,
        batch_size: int = 1,
        **parameters: Any,
    ) -> list[dict[str, str]]:
        encoded = self._encode(text, truncation, parameters).to(self.model.device)
        encoded.pop("token_type_ids", None)
        texts = self.tokenizer.batch_decode(
            self.model.generate(**{**encoded, **parameters}),
            skip_special_tokens=True,
            clean_up_tokenization_spaces=clean_up_tokenization_spaces,
        )
        return [{self._key: text} for text in texts]

    def _encode(self, text: str, truncation: Any, parameters: dict[str, Any]) -> Any:
        """Takes a translation's languages out of `parameters`."""
        options = {"truncation": truncation, "return_tensors": "pt"}
        if self.task.startswith("translation"):
            source, target = self.task.split("_")[1::2] or ("", "")
            languages = {
                "src_lang": parameters.pop("src_lang", source or None),
                "tgt_lang": parameters.pop("tgt_lang", target or None),
            }
            # Only a multilingual tokenizer has it.
            if build := getattr(self.tokenizer, "_build_translation_inputs", None):
                return build(text, **options, **languages)
        return self.tokenizer(self._prefix + text, **options)
