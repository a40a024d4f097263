// Follows the server: whether it answers, and what it serves. Every path is relative, so that the
// page works behind a proxy's prefix.

import { byId, setOptions, setText } from "./dom.js";
import * as gauges from "./gauges.js";
import * as playground from "./playground.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;

let wanted = new URLSearchParams(location.search).get("model");
let schemas = null;
let wake = () => {};

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`${path} gave ${response.status}`);
  return response;
}

// The server draws the heading and the plan, so they are taken from a fresh copy of the page.
async function redraw(query) {
  const fresh = new DOMParser().parseFromString(await (await get(`ui${query}`)).text(), "text/html");
  document.title = fresh.title;
  for (const id of ["heading", "plan"]) byId(id).replaceWith(fresh.getElementById(id));
  gauges.clear();
}

function status(verdict, problem = "") {
  setText(byId("verdict"), verdict);
  byId("verdict").className = { Serving: "good", Unreachable: "bad", "Not ready": "bad" }[verdict] ?? "";
  setText(byId("problem"), problem);
}

function report({ layout, problem, model }) {
  if (!layout) return status("Loading", "The model is still loading. This page follows when it is ready.");
  if (problem) return status("Not ready", problem);
  if (!model) return status("No model", "No model is loaded yet. POST /models loads one, and it then appears here.");
  const isOther = wanted !== null && wanted !== model.name;
  status("Serving", isOther ? `No model here is named “${wanted}”, so this is “${model.name}”.` : "");
}

async function refresh() {
  const asked = wanted;
  const query = asked === null ? "" : `?${new URLSearchParams({ model: asked })}`;
  const state = await (await get(`ui/state${query}`)).json();
  if (state.stamp !== byId("heading").dataset.stamp) await redraw(query);
  schemas ??= (await (await get("api-doc/openapi.json")).json()).components.schemas;
  const metrics = state.model && (await (await get("metrics")).text());
  // The user has chosen another model meanwhile.
  if (asked !== wanted) return;
  byId("keys").hidden = !state.needs_key;
  byId("models").hidden = state.layout === "one" || !state.model;
  // While a server loads, what was typed and answered before its restart stays in sight.
  if (state.layout) byId("try").hidden = !state.model;
  setOptions(byId("model"), state.names);
  if (state.model) {
    byId("model").value = state.model.name;
    playground.offer(state, schemas);
    gauges.update(metrics, state);
  } else {
    gauges.clear();
  }
  report(state);
}

byId("model").addEventListener("change", ({ target }) => {
  wanted = target.value;
  history.replaceState(null, "", `?${new URLSearchParams({ model: wanted })}`);
  wake();
});

for (;;) {
  const asked = wanted;
  try {
    await refresh();
  } catch {
    status("Unreachable", "The server does not answer. This page follows when it is back.");
    gauges.clear();
  }
  if (asked === wanted) await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
}
