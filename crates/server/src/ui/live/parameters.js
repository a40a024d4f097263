// The controls for a task's main parameters. Types, meanings and defaults are the OpenAPI document's.

import { byId, exactly, field, make, setOptions } from "./dom.js";

const HINT = "A parameter that is left empty keeps the endpoint's default.";
// These are lists. One that is typed on a line has commas between its items.
const WITH_COMMAS = ["candidate_labels", "choices", "targets"];

// Each takes a control's text to the parameter's value.
let readers = new Map();

const items = (text, separator) => text.split(separator).filter((it) => it.trim());

const number = (text) => (/^[1-9]\d*$/.test(text) ? exactly(text) : Number(text));

function menu(options) {
  const select = make("select");
  setOptions(select, ["", ...options.map(String)], (it) => it || "default");
  return [select, (text) => options.find((it) => String(it) === text)];
}

function control(name, schema) {
  const kind = schema.anyOf?.[0] ?? schema;
  if (WITH_COMMAS.includes(name)) {
    return [make("input", { placeholder: "one, another" }), (text) => items(text, ",").map((it) => it.trim())];
  }
  if (name === "stop") {
    return [make("textarea", { rows: 1, placeholder: "one on each line" }), (text) => items(text, "\n")];
  }
  if (kind.enum) return menu(kind.enum);
  if (kind.type === "boolean") return menu([true, false]);
  const placeholder = String(schema.default ?? "default");
  if (kind.type === "string") return [make("input", { placeholder }), String];
  const step = kind.type === "integer" ? 1 : "any";
  return [make("input", { type: "number", step, min: kind.minimum ?? "", placeholder }), number];
}

function add(name, label, [element, read], meaning, isWide) {
  Object.assign(element, { id: `parameter-${name}`, title: meaning });
  readers.set(name, read);
  const box = field(label, element);
  box.classList.toggle("wide", isWide);
  byId("parameters").append(box);
  return element;
}

export function build(form, model, schemas) {
  const declared = schemas[model.parameters_schema]?.properties ?? {};
  // A script may not expect a parameter that its callers never send.
  const values = { ...(model.has_script ? {} : form.suggested), ...form.needed };
  readers = new Map();
  byId("parameters").replaceChildren();
  add("adapter_id", "Adapter", [make("select"), String], declared.adapter_id?.description ?? "", true);
  offerAdapters(model);
  for (const name of form.main ?? []) {
    // A name that the document lacks is taken as text.
    const schema = declared[name] ?? { type: "string", description: "" };
    const made = control(name, schema);
    const isShort = made[0].type === "number" || made[0].type === "select-one";
    const element = add(name, name, made, schema.description, !isShort || name.length > 18);
    if (name in model.presets) element.placeholder = model.presets[name] ?? "set by the server";
    else element.value = values[name] ?? "";
  }
  const more = make("textarea", { rows: 1, placeholder: '{"name": "value"}', spellcheck: false });
  add("more", "Other parameters, as JSON", [more, object], "Any parameter in the API reference.", true);
  byId("meaning").textContent = HINT;
}

// Adapters come and go while the server runs.
export function offerAdapters({ adapters }) {
  const select = byId("parameter-adapter_id");
  setOptions(select, ["", ...adapters], (it) => it || "none: the base model");
  select.parentElement.hidden = !adapters.length;
}

function object(text) {
  try {
    const value = exactly(text);
    if (Object.getPrototypeOf(value) === Object.prototype) return value;
  } catch {
    // The message below says more than the parser's.
  }
  throw new Error('The other parameters must be a JSON object, such as {"top_k": 3}.');
}

// Gives a function that types the controls' texts again, once they have been built anew.
export function remember() {
  const texts = [...readers.keys()].map((name) => [name, byId(`parameter-${name}`).value]);
  return () => texts.forEach(([name, text]) => (byId(`parameter-${name}`).value = text));
}

export function read() {
  const given = [...readers].map(([name, reader]) => [name, byId(`parameter-${name}`).value, reader]);
  const filled = given.filter(([, text]) => text.trim());
  const { more, ...main } = Object.fromEntries(filled.map(([name, text, reader]) => [name, reader(text)]));
  return { ...main, ...more };
}

// A title is shown to neither a keyboard nor a finger.
byId("parameters").addEventListener("focusin", ({ target }) => {
  byId("meaning").textContent = target.title || HINT;
});
