// The form that tries the model: its fields, one request at a time, and the conversation so far.

import { plain, results, textOf, token } from "./answers.js";
import { byId, chosenTab, field, make, notice, setTabs } from "./dom.js";
import { formsFor } from "./forms.js";
import * as parameters from "./parameters.js";
import { isNative, send, watched } from "./request.js";
import { CLIENTS } from "./snippets.js";

const SHOWN_CHARACTERS = 20000;
const DRAW_MS = 50;

let server = null;
let schemas = null;
let forms = [];
let form = null;
// What the user has typed in each field, which outlasts a change of form or of model.
const drafts = {};
// The conversation, as pairs of a message and its reply.
let turns = [];
let lastRequest = null;
let running = null;
// For each form of this model that has been left, what puts it back as it was.
const left = new Map();

function control({ id, label, kind, example = "", rows = 3, accept, required = false }) {
  if (kind === "file") return field(label, make("input", { id, type: "file", accept, required }));
  return field(label, make("textarea", { id, rows, required, value: drafts[id] || example, spellcheck: id !== "body" }));
}

function values() {
  const read = ({ id, kind }) => {
    const { value, files } = byId(id);
    if (kind === "lines") return [id, value.split("\n").filter((line) => line.trim())];
    return [id, kind === "file" ? files[0] : value];
  };
  return Object.fromEntries([form.opening, ...form.fields].filter(Boolean).map(read));
}

function compose() {
  const given = values();
  if (form.isTyped) return { server, text: given.body };
  const chosen = parameters.read();
  // Behind hooks, only an answer that was asked for its tokens has them.
  if (!isNative(server) && !byId("colouring").hidden && byId("colours").checked) chosen.details = true;
  const body = form.body(given, turns);
  // In TGI's dialect, a body with no `parameters` at all samples.
  if (Object.keys(chosen).length || (form.generates && isNative(server))) body.parameters = chosen;
  const takesFile = "file" in given;
  return { server, body, file: takesFile ? (given.file ?? new File([], "FILE")) : undefined };
}

// A chat's message leaves its field when it is sent, and until there is another it is still the request's.
function current() {
  const request = compose();
  const isSent = form.isChat && lastRequest && !byId("prompt").value;
  return isSent ? { ...request, body: { ...request.body, inputs: lastRequest.body.inputs } } : request;
}

function showSnippet() {
  if (!form) return;
  try {
    byId("snippet").textContent = CLIENTS[chosenTab(byId("clients"))](current());
  } catch (error) {
    byId("snippet").textContent = error.message;
  }
  byId("copy").textContent = "Copy";
}

function clearAnswers() {
  running?.abort();
  running = lastRequest = null;
  turns = [];
  for (const id of ["turns", "result", "timing"]) byId(id).replaceChildren();
  byId("raw").hidden = byId("turns").hidden = byId("clear").hidden = true;
  showRunning();
}

function showForm() {
  form = forms.find((it) => it.title === chosenTab(byId("forms")));
  clearAnswers();
  byId("opening").replaceChildren(...(form.opening ? [control(form.opening)] : []));
  byId("fields").replaceChildren(...form.fields.map(control));
  byId("settings").hidden = Boolean(form.isTyped);
  byId("colouring").hidden = !(form.generates && server.model.has_engine);
  parameters.build(form, server.model, schemas);
  left.get(form.title)?.();
  showSnippet();
}

function leaveForm() {
  const retype = parameters.remember();
  const kept = [turns, lastRequest];
  // A turn that is still running is abandoned.
  const shown = [...byId("turns").children].slice(0, 2 * turns.length);
  left.set(form.title, () => {
    retype();
    [turns, lastRequest] = kept;
    byId("turns").replaceChildren(...shown);
    byId("turns").hidden = byId("clear").hidden = !turns.length;
  });
}

// Is told each second what the server has. The form is made anew only for another model.
export function offer(state, declared) {
  const shape = ({ layout, model }) => JSON.stringify([layout, { ...model, adapters: null }]);
  const before = server;
  server = state;
  schemas = declared;
  if (before && shape(before) === shape(state)) {
    parameters.offerAdapters(state.model);
    if (before.needs_key !== state.needs_key) showSnippet();
    return;
  }
  left.clear();
  forms = formsFor(state.model);
  setTabs(byId("forms"), forms.map((it) => it.title));
  showForm();
}

function showRunning() {
  if (!running && document.activeElement === byId("stop")) byId("send").focus();
  // A button that is disabled would lose the keyboard's focus.
  byId("send").ariaDisabled = String(Boolean(running));
  byId("stop").hidden = !running;
  byId("result").ariaBusy = byId("turns").ariaBusy = String(Boolean(running));
}

// Makes a change to the answer, and keeps its end in sight unless the user has scrolled away.
function following(reply, change) {
  const log = byId("turns");
  const isAtEnd = form.isChat
    ? log.scrollHeight - log.scrollTop - log.clientHeight < 40
    : Math.abs(reply.getBoundingClientRect().bottom - innerHeight) < 60;
  change();
  if (isAtEnd && form.isChat) log.scrollTop = log.scrollHeight;
  else if (isAtEnd && reply.getBoundingClientRect().bottom > innerHeight) reply.scrollIntoView({ block: "end" });
}

function openReply(message) {
  const reply = make("div", { className: "reply" });
  byId("answer")?.removeAttribute("id");
  reply.id = "answer";
  byId("result").replaceChildren(...(form.isChat ? [] : [reply]));
  if (form.isChat) {
    byId("turns").hidden = byId("clear").hidden = false;
    byId("turns").append(make("div", { className: "text user" }, message), reply);
    byId("turns").scrollTop = byId("turns").scrollHeight;
    byId("prompt").value = drafts.prompt = "";
  }
  return reply;
}

function asText(answer) {
  const text = typeof answer === "string" ? answer : JSON.stringify(answer, null, 2);
  return text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)}\n… (${text.length} characters in all)` : text;
}

function reachedLimit({ answer, generatedTokens }, { body }) {
  const reasons = results(answer).map((it) => it?.details?.finish_reason).filter(Boolean);
  if (reasons.length) return reasons.includes("length");
  // A hook's answer may have no details, but the header counts what the engine generated for it.
  const limit = body?.parameters?.max_new_tokens ?? server.model.presets.max_new_tokens;
  return Boolean(form.generates && limit && generatedTokens >= limit);
}

function showOutcome(outcome, request, given, place) {
  let drawn = null;
  try {
    // A chat's reply never repeats the message.
    drawn = form.draw(outcome.answer, form.isChat ? {} : given);
  } catch {
    // A hook may use a known key for something else. Its answer is then shown as JSON.
  }
  place.replaceWith(drawn ?? make("pre", { tabIndex: 0 }, asText(outcome.answer)));
  byId("raw").hidden = !drawn;
  byId("raw").firstElementChild.textContent = outcome.wasStreamed ? "The stream's last event" : "The answer as it came";
  byId("raw").lastElementChild.textContent = asText(outcome.raw);
  // A hook may add keys that are not drawn.
  byId("raw").open ||= server.model.has_script;
  if (reachedLimit(outcome, request)) {
    byId("answer").append(notice("The answer reached its limit on length. Raise max_new_tokens for more."));
  }
}

async function run(request, given, controller) {
  const reply = openReply(given.prompt);
  const text = plain("");
  reply.append(text);
  (form.isChat ? byId("send") : byId("result")).scrollIntoView({ block: "nearest" });
  const began = performance.now();
  let count = 0;
  const showTiming = () => {
    const seconds = ((performance.now() - began) / 1000).toFixed(2);
    byId("timing").textContent = count ? `${count} ${count > 1 ? "tokens" : "token"} in ${seconds} s` : `${seconds} s`;
  };
  const onNotices = (notices) => notices && reply.append(notice(notices));
  // Each drawing lays the whole text out again, so one for each token would fall behind a fast model.
  const undrawn = [];
  const onToken = (it) => {
    count += 1;
    if (!it.special) undrawn.push(it);
  };
  const drawTokens = () => {
    const fresh = undrawn.splice(0);
    const parts = byId("colours").checked ? fresh.map(token) : [fresh.map((it) => it.text).join("")];
    if (fresh.length && running === controller) following(reply, () => parts.forEach((it) => text.append(it)));
  };
  const drawing = setInterval(drawTokens, DRAW_MS);
  // A screen reader says this text whenever it changes, so it is written only twice.
  byId("timing").textContent = "Answering…";
  let said = null;
  try {
    const sent = form.generates && isNative(server) ? watched(request) : request;
    const key = server.needs_key ? byId("key").value : "";
    const outcome = await send(sent, key, controller.signal, { onNotices, onToken });
    if (running !== controller) return;
    count ||= outcome.generatedTokens;
    following(reply, () => showOutcome(outcome, request, given, text));
    said = textOf(results(outcome.answer)[0]);
    showTiming();
  } catch (error) {
    // The form has been replaced, and this answer with it.
    if (running !== controller) return;
    drawTokens();
    said = text.textContent || null;
    if (said === null) text.remove();
    const wasStopped = controller.signal.aborted;
    following(reply, () => reply.append(wasStopped ? notice("Stopped.") : notice(error.message, true)));
    byId("timing").textContent = "";
  } finally {
    clearInterval(drawing);
  }
  if (form.isChat) endTurn(given.prompt, said, reply);
  else if (!count) byId("result").scrollIntoView({ block: "nearest" });
}

// A message that got no reply is no part of the conversation, and goes back to be sent again.
function endTurn(message, said, reply) {
  if (said !== null) return void turns.push([message, said]);
  reply.previousElementSibling.remove();
  byId("result").append(reply);
  byId("turns").hidden = byId("clear").hidden = !turns.length;
  byId("prompt").value = drafts.prompt = byId("prompt").value || message;
  byId("result").scrollIntoView({ block: "nearest" });
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  let request;
  try {
    request = lastRequest = compose();
  } catch (error) {
    return byId("result").replaceChildren(notice(error.message, true));
  }
  const controller = (running = new AbortController());
  byId("raw").hidden = true;
  showRunning();
  await run(request, values(), controller);
  if (running === controller) running = null;
  showRunning();
  showSnippet();
});

// The second click of a double click would send again, if the first had been answered already.
byId("send").addEventListener("click", (event) => (running || event.detail > 1) && event.preventDefault());
byId("stop").addEventListener("click", () => running?.abort());

byId("clear").addEventListener("click", () => {
  clearAnswers();
  showSnippet();
  byId("prompt").focus();
});

byId("try").addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  const isMessage = form.isChat && event.target.id === "prompt" && !event.shiftKey;
  if (event.key !== "Enter" || event.isComposing || !(isMessage || event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (!running) byId("try").requestSubmit();
});

byId("try").addEventListener("input", ({ target }) => {
  if (target.name === "forms") {
    // The JSON begins as the body that the last form would have sent.
    try {
      if (!form.isTyped) drafts.body = JSON.stringify(current().body, null, 2).replace("\\u0000file\\u0000", "BASE64");
    } catch {
      drafts.body ??= "{}";
    }
    leaveForm();
    return showForm();
  }
  if (target.matches("#fields textarea, #opening textarea")) drafts[target.id] = target.value;
  if (target.id === "file") preview(target);
  byId("try").classList.toggle("coloured", byId("colours").checked);
  showSnippet();
});

function preview(input) {
  input.nextElementSibling?.remove();
  const [file] = input.files;
  if (!file?.type.startsWith("image/")) return;
  const reader = new FileReader();
  reader.onload = () => input.files[0] === file && input.after(make("img", { className: "preview", src: reader.result, alt: "" }));
  reader.readAsDataURL(file);
}

byId("copy").addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText(byId("snippet").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from a page that is neither on HTTPS nor on this machine.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
});

setTabs(byId("clients"), Object.keys(CLIENTS));
