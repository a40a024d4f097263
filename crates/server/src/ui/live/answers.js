// Draws answers. A hook may answer in any shape, so each function gives null for one it does not know.

import { make } from "./dom.js";

const TEXT_KEYS = ["generated_text", "summary_text", "translation_text", "text"];
const SHOWN_NUMBERS = 8;

const isNumber = (value) => typeof value === "number";
const isList = (value, test) => Array.isArray(value) && value.every(test);
const isVector = (value) => isList(value, isNumber) && value.length > 0;
const isSparse = (value) => isList(value, (it) => isNumber(it?.index) && isNumber(it.value));
const isScored = (value) => isNumber(value?.score);
const isSpan = (value) => isScored(value) && isNumber(value.start) && isNumber(value.end);
const faint = (text) => make("p", { className: "faint" }, text);
const group = (...parts) => make("div", { className: "reply" }, ...parts);
const listed = (answer) => [answer].flat(2);

export const plain = (text) => make("div", { className: "text" }, text);

// Scores from 0 to 1 are drawn to that scale, and others, such as logits, to the largest of them.
function bars(rows) {
  const scale = rows.reduce((most, [, score]) => Math.max(most, Math.abs(score)), 1);
  const row = ([label, score]) => {
    const bar = make("i", { className: score < 0 ? "negative" : "" });
    bar.style.width = `${(100 * Math.abs(score)) / scale}%`;
    return make("li", {}, make("span", {}, String(label)), make("b", {}, score.toFixed(3)), bar);
  };
  return make("ul", { className: "bars" }, rows.map(row));
}

export function labels(answer) {
  const found = listed(answer);
  const { labels: names, scores } = found[0] ?? {};
  if (Array.isArray(names) && isVector(scores)) return bars(scores.map((it, at) => [names[at], it]));
  const isLabel = (it) => isScored(it) && "label" in it;
  return found.length && found.every(isLabel) ? bars(found.map((it) => [it.label, it.score])) : null;
}

export function guesses(answer) {
  const masks = Array.isArray(answer?.[0]) ? answer : [answer];
  if (!isList(masks, (mask) => isList(mask, (it) => isScored(it) && "token_str" in it))) return null;
  const draw = (mask, at) => [
    masks.length > 1 && faint(`Mask ${at + 1}`),
    bars(mask.map((it) => [it.token_str, it.score])),
  ];
  return group(masks.flatMap(draw));
}

// The server counts code points, where JavaScript's indices count UTF-16 units.
function marked(text, spans) {
  const characters = [...text];
  const slice = (start, end) => characters.slice(start, end).join("");
  const kinds = [...new Set(spans.map((it) => it.label))];
  const parts = [];
  let done = 0;
  for (const { start, end, score, label } of spans.toSorted((a, b) => a.start - b.start)) {
    if (end <= Math.max(start, done)) continue;
    const mark = make("mark", { title: `Score ${score.toFixed(3)}` }, slice(Math.max(start, done), end));
    mark.style.setProperty("--hue", 175 + 137 * kinds.indexOf(label));
    if (label !== undefined) mark.dataset.label = label;
    parts.push(slice(done, start), mark);
    done = end;
  }
  return make("div", { className: "text marked" }, parts, slice(done));
}

export function entities(answer, { prompt }) {
  if (!isList(answer, isSpan)) return null;
  const spans = answer.map((it) => ({ ...it, label: it.entity_group ?? it.entity }));
  return group(marked(prompt, spans), !spans.length && faint("No entity was found."));
}

export function spans(answer, { context }) {
  const found = listed(answer);
  if (!found.length || !found.every((it) => isSpan(it) && "answer" in it)) return null;
  const rows = found.map((it) => [it.answer || "(no answer)", it.score]);
  return group(bars(rows), marked(context, found.slice(0, 1)));
}

export function ranking(answer, { others }) {
  const scores = answer?.similarities ?? answer;
  if (isVector(scores)) return bars(scores.map((it, at) => [others[at], it]));
  const isRanked = (it) => isScored(it) && isNumber(it.index);
  return isList(answer, isRanked) ? bars(answer.map((it) => [others[it.index], it.score])) : null;
}

const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);

function sparseDot(a, b) {
  const weights = new Map(b.map((it) => [it.index, it.value]));
  return a.reduce((sum, it) => sum + it.value * (weights.get(it.index) ?? 0), 0);
}

// The mean of a vector for each token, however deeply those are nested.
function pooled(value) {
  if (isVector(value)) return value;
  const rows = Array.isArray(value) && value.map(pooled);
  if (!rows?.length || rows.includes(null)) return null;
  return rows[0].map((_, at) => rows.reduce((sum, row) => sum + row[at], 0) / rows.length);
}

function beginning(numbers) {
  const shown = numbers.slice(0, SHOWN_NUMBERS).join(", ");
  return make("pre", {}, numbers.length > SHOWN_NUMBERS ? `${shown}, …` : shown);
}

export function vector(answer) {
  const mean = pooled(answer);
  if (!mean) return null;
  const how = listed(answer).length > mean.length ? ", as the mean of its rows" : "";
  return group(faint(`A vector of ${mean.length} numbers${how}`), beginning(mean.map((it) => it.toFixed(4))));
}

// The server gives a vector for each text, and the page compares the first with the others.
export function embeddings(answer, { others }) {
  const items = answer?.embeddings ?? answer;
  if (!Array.isArray(items) || items.length !== others.length + 1) return null;
  const compared = (title, [first, ...rest], measure) =>
    rest.length ? [faint(title), bars(rest.map((it, at) => [others[at], measure(first, it)]))] : [];
  if (items.every(isSparse)) {
    const heaviest = items[0].toSorted((a, b) => b.value - a.value);
    return group(
      compared("Dot product with the first text", items, sparseDot),
      faint(`The first text has weights for ${heaviest.length} token ids`),
      beginning(heaviest.map((it) => `${it.index}: ${it.value.toFixed(3)}`)),
    );
  }
  const vectors = items.map(pooled);
  if (vectors.includes(null)) return null;
  return group(compared("Cosine similarity to the first text", vectors, cosine), vector(items[0]));
}

export function token({ text, logprob }) {
  if (!isNumber(logprob)) return text;
  const chance = Math.exp(logprob);
  const span = make("span", { className: "token", title: `${(100 * chance).toPrecision(3)}%` }, text);
  span.style.setProperty("--chance", chance);
  return span;
}

// The text is the server's, which may begin with the prompt or have lost spaces between its tokens.
// So the tokens are matched from its end, and what is left in front stays plain.
function withTokens(text, tokens, prompt) {
  const parts = [];
  let end = text.length;
  for (const it of tokens.filter((it) => !it.special && it.text).reverse()) {
    const piece = text.endsWith(it.text, end) ? it.text : it.text.trim();
    if (!text.endsWith(piece, end)) break;
    parts.push(token({ ...it, text: piece }));
    end -= piece.length;
  }
  const front = text.slice(0, end);
  const echo = prompt && front.startsWith(prompt) ? prompt : "";
  return plain([echo && make("span", { className: "echo" }, echo), front.slice(echo.length), ...parts.reverse()]);
}

// The text of one result. An echoed chat has it in its last message.
export function textOf(result) {
  const value = typeof result === "string" ? result : TEXT_KEYS.map((key) => result?.[key]).find((it) => it != null);
  const text = Array.isArray(value) ? value.at(-1)?.content : value;
  return typeof text === "string" ? text : null;
}

export const results = listed;

export function texts(answer, { prompt }) {
  const draw = (result) => {
    const text = textOf(result);
    const tokens = result.details?.tokens ?? [];
    const { reasoning, tool_calls: calls } = Array.isArray(result.generated_text) ? result.generated_text.at(-1) : result;
    const chunk = (it) => `${it.timestamp?.map((time) => time?.toFixed(2)).join(" – ") ?? it.language}  ${it.text}`;
    return [
      reasoning && make("details", {}, make("summary", {}, "Reasoning"), plain(reasoning)),
      text.trim() ? withTokens(text, tokens, prompt) : !calls && faint("The answer is empty."),
      calls && make("pre", {}, JSON.stringify(calls, null, 2)),
      result.choices && labels(result.choices),
      Array.isArray(result.chunks) && result.chunks.every((it) => it?.text != null) && make("pre", {}, result.chunks.map(chunk).join("\n")),
      tokens.length > 0 && make("p", { className: "faint legend" }, "Green tokens were likely, and red ones were not."),
    ];
  };
  const found = listed(answer);
  return found.length && found.every((it) => textOf(it) !== null) ? group(found.flatMap(draw)) : null;
}

export const anything = (answer, values) => labels(answer) ?? texts(answer, values);
