// For each task: the fields to fill, the body that they make, and how its answer is drawn.
//
// A field's `kind` is `lines` for a list with an item on each line, `file`, or else text. `main` names
// the parameters that get a control, and `suggested` gives values that make a fuller answer to draw.

import * as draw from "./answers.js";

// Stands in a body for the file, which is read only when the request is sent.
export const FILE = "\0file\0";

const SHIP = "The Mary Anne left Bristol on Monday with a cargo of tea, and is due in Oslo on Friday.";
const OTHERS = "A ship is carrying tea to Norway.\nThe train to London was late.\nI like coffee.";
const LABELS = { candidate_labels: "shipping, cooking, sport" };
const GENERATION = ["max_new_tokens", "do_sample", "temperature", "top_p", "repetition_penalty", "seed", "long_input"];

const prompt = (label, example = "", rows = 3) => ({ id: "prompt", label, example, rows, required: true });
const others = (label, required) => ({ id: "others", label, example: OTHERS, kind: "lines", required });
const file = (label, accept) => ({ id: "file", label, accept, kind: "file", required: true });

const ofText = (example, more) => ({
  title: "Text",
  fields: [prompt("Text", example)],
  body: (values) => ({ inputs: values.prompt }),
  ...more,
});

const ofFile = (label, accept, more) => ({
  title: "File",
  fields: [file(label, accept)],
  body: () => ({ inputs: FILE }),
  draw: draw.anything,
  ...more,
});

const image = (more) => ofFile("Image", "image/*", more);

const embedder = (main) => ({
  title: "Text",
  fields: [prompt("Text", SHIP, 2), others("Texts to compare it with, one on each line", false)],
  body: (values) => ({ inputs: [values.prompt, ...values.others] }),
  draw: draw.embeddings,
  main,
});

function generator(model) {
  const languages = model.has_languages ? ["src_lang", "tgt_lang"] : [];
  // TGI's default would fill the context, and the toolkit's ends after 20 tokens.
  const length = Math.min(256, Math.ceil(model.max_output_tokens / 2));
  const isOpenEnded = model.task === "text-generation" && !("max_length" in model.presets);
  return {
    generates: true,
    draw: draw.texts,
    main: [...languages, ...GENERATION, "num_beams", "stop", ...(model.has_engine ? ["choices"] : [])],
    suggested: isOpenEnded ? { max_new_tokens: length || 256 } : {},
  };
}

const completion = (model) => ofText("", { ...generator(model), fields: [prompt("Prompt", "", 4)] });

const chat = (model) => ({
  ...generator(model),
  title: "Chat",
  isChat: true,
  opening: { id: "system", label: "System prompt", rows: 1 },
  fields: [prompt("Message", "", 2)],
  body: ({ system, prompt }, turns) => ({
    inputs: [
      ...(system ? [{ role: "system", content: system }] : []),
      ...turns.flatMap(([asked, answered]) => [
        { role: "user", content: asked },
        { role: "assistant", content: answered },
      ]),
      { role: "user", content: prompt },
    ],
  }),
});

const conversation = (model) => ({
  ...chat(model),
  opening: null,
  body: ({ prompt }, turns) => ({
    inputs: {
      text: prompt,
      past_user_inputs: turns.map((turn) => turn[0]),
      generated_responses: turns.map((turn) => turn[1]),
    },
  }),
});

function forTask(model) {
  const task = model.task ?? "";
  switch (task.startsWith("translation") ? "translation" : task) {
    case "text-generation":
    case "text2text-generation":
      if (model.has_chat_template === false) return [completion(model)];
      // The fallback's model may have no template, and a script may expect only a text.
      if (!model.has_engine || model.has_script) return [completion(model), chat(model)];
      return [chat(model), completion(model)];
    case "summarization":
    case "translation":
      return [{ ...completion(model), fields: [prompt("Text", "", 5)] }];
    case "conversational":
      return [conversation(model)];
    case "text-classification":
    case "sentiment-analysis":
      return [ofText("I like tea.", { draw: draw.labels, main: ["top_k", "function_to_apply", "long_input"], suggested: { top_k: 5 } })];
    case "zero-shot-classification":
      return [ofText(SHIP, { draw: draw.labels, main: ["candidate_labels", "hypothesis_template", "multi_label"], needed: LABELS })];
    case "token-classification":
    case "ner": {
      const suggested = { aggregation_strategy: "simple" };
      return [ofText(SHIP, { draw: draw.entities, main: ["aggregation_strategy", "long_input"], suggested })];
    }
    case "fill-mask":
      return [ofText(`The ship is in the ${model.mask_token ?? "[MASK]"}.`, { draw: draw.guesses, main: ["top_k", "long_input", "targets"] })];
    case "question-answering":
      return [{
        title: "Text",
        fields: [prompt("Question", "What is the cargo?", 1), { id: "context", label: "Context", example: SHIP, rows: 4, required: true }],
        body: (values) => ({ inputs: { question: values.prompt, context: values.context } }),
        draw: draw.spans,
        main: ["top_k", "max_answer_len", "handle_impossible_answer"],
      }];
    case "feature-extraction":
      return [embedder(["long_input"])];
    case "sentence-embeddings":
      return [embedder(["normalize", "dimensions", "prompt_name", "long_input"])];
    case "sparse-embeddings":
      return [embedder(["prompt_name", "long_input"])];
    case "sentence-similarity":
      return [{
        title: "Text",
        fields: [prompt("Text", SHIP, 2), others("Texts to compare it with, one on each line", true)],
        body: (values) => ({ inputs: { source_sentence: values.prompt, sentences: values.others } }),
        draw: draw.ranking,
        main: ["prompt_name", "long_input"],
      }];
    case "sentence-ranking":
      return [{
        title: "Text",
        fields: [prompt("Query", "What is the ship carrying?", 1), others("Texts to rank, one on each line", true)],
        body: ({ prompt: query, others: texts }) => (model.is_tei ? { query, texts } : { inputs: { query, texts } }),
        draw: draw.ranking,
        main: ["top_k", "function_to_apply"],
      }];
    case "automatic-speech-recognition":
      return [ofFile("Recording", "audio/*,video/mp4", { main: ["language", "task", "return_timestamps", "prompt"] })];
    case "image-classification":
      return [image({ main: ["top_k", "function_to_apply"] })];
    case "image-feature-extraction":
      return [image({ draw: draw.vector, main: ["pool"] })];
    case "zero-shot-image-classification":
      return [image({ main: ["candidate_labels", "hypothesis_template"], needed: { candidate_labels: "a ship, a cat, a cup of tea" } })];
    case "visual-question-answering":
    case "document-question-answering":
      return [image({
        fields: [file("Image", "image/*"), prompt("Question", "", 1)],
        body: (values) => ({ inputs: { image: FILE, question: values.prompt } }),
      })];
    default: {
      // A script's own model, or a pipeline that only the fallback has.
      const forms = [ofText("", { draw: draw.anything }), ofFile("File", "")];
      return /image|audio|video|object|depth/.test(task) && !task.startsWith("text-to") ? forms.reverse() : forms;
    }
  }
}

// A hook may read any body, so every model also takes one as it is typed.
const typed = {
  title: "JSON",
  isTyped: true,
  fields: [{ id: "body", label: "The request's body", rows: 8, required: true }],
  draw: () => null,
};

export const formsFor = (model) => [...forTask(model), typed];
