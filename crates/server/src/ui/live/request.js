// Sends a request to /invocations, which is the route that SageMaker calls and that runs the hooks.
//
// A request is `{server, body, file}`, or `{server, text}` for a body as it was typed. `server` is
// the state that the server last reported.

import { exactly } from "./dom.js";
import { FILE } from "./forms.js";

// The server refuses to stream with these, or has more to say in a whole answer.
const WHOLE_ONLY = ["best_of", "choices", "decoder_input_details", "num_return_sequences", "return_tensors"];

export const pathOf = ({ layout, model }) =>
  layout === "one" ? "invocations" : `models/${encodeURIComponent(model.name)}/invoke`;

export const isNative = ({ model }) => model.has_engine && !model.has_script;

// A file goes as it is, unless the body has more to say. Then it goes into the JSON, in base64.
export const isBareFile = ({ body }) => body?.inputs === FILE && Object.keys(body).length === 1;

export const mediaTypeOf = (request) =>
  isBareFile(request) ? request.file.type || "application/octet-stream" : "application/json";

// The JSON before and after the place of the file's base64. Without a file it is in one piece.
export const piecesOf = ({ body, text }) =>
  text === undefined ? JSON.stringify(body).split(JSON.stringify(FILE).slice(1, -1)) : [text];

// The same request, with the tokens and the finish reason. They change no text, and no hook sees them.
export function watched(request) {
  const { server, body } = request;
  const parameters = { ...body.parameters, details: true };
  const given = { ...server.model.presets, ...parameters };
  const streams = !WHOLE_ONLY.some((name) => name in given) && given.long_input !== "chunk";
  return { ...request, body: { ...body, parameters, ...(streams && { stream: true }) } };
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => exactly(line.slice(5)));
  }
}

function parsed(text) {
  try {
    return exactly(text);
  } catch {
    return text;
  }
}

// Gives a stream the shape of a whole answer.
async function gather(response, onToken, isTyped) {
  const all = [];
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.message);
    all.push(event);
    if (event.token) onToken(event.token);
  }
  const last = all.at(-1);
  // A typed body gets its events as they came, in whatever protocol.
  if (last && isTyped) return { answer: all, raw: all };
  if (typeof last?.generated_text !== "string") throw new Error("The answer was cut off.");
  return { answer: { ...last, details: { ...last.details, tokens: all.map((it) => it.token) } }, raw: last, wasStreamed: true };
}

async function exchange(request, headers, signal, { onNotices, onToken }) {
  const body = isBareFile(request) ? request.file : piecesOf(request).join(request.file && (await base64(request.file)));
  const response = await fetch(pathOf(request.server), { method: "POST", headers, body, signal });
  if (!response.ok) {
    const refusal = parsed(await response.text());
    // `message` has the fix, which TGI's `error` lacks. A hook or a proxy may send neither.
    const said = typeof refusal === "string" ? refusal.slice(0, 500) : JSON.stringify(refusal);
    throw new Error(refusal?.message ?? `Status ${response.status}. ${said}`);
  }
  onNotices(response.headers.get("X-Amzn-SageMaker-Custom-Attributes"));
  if (response.headers.get("Content-Type") === "text/event-stream") return gather(response, onToken, request.text !== undefined);
  const answer = parsed(await response.text());
  return { answer, raw: answer, generatedTokens: Number(response.headers.get("X-Generated-Tokens")) };
}

export async function send(request, key, signal, listeners) {
  // The last shows that this is the server's own page, even through a proxy that renames it.
  const headers = new Headers({ "Content-Type": mediaTypeOf(request), Accept: "application/json", "X-Plimsoll-Page": "ui" });
  // A header is bytes, and the server compares them with its key's UTF-8.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  try {
    return await exchange(request, headers, signal, listeners);
  } catch (error) {
    // That is how `fetch` reports any failure of the network.
    throw error instanceof TypeError ? new Error("The connection to the server was lost.") : error;
  }
}
