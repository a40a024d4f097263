// The last minute of the server's load, from /metrics.

import { byId } from "./dom.js";

const HISTORY = 60;
const histories = { requests: [], speed: [], reading: [], running: [], waiting: [], cache: [] };
let before = null;

const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

function show(id, value, text = figure(value), ceiling = null) {
  const history = histories[id];
  history.push(value);
  history.splice(0, history.length - HISTORY - 1);
  const top = ceiling ?? Math.max(1, ...history);
  const x = (index) => 120 - (120 / HISTORY) * (history.length - 1 - index);
  const points = history.map((past, index) => `L${x(index)},${31 - (30 * past) / top}`);
  byId(id).textContent = text;
  byId(`${id}-history`).setAttribute("d", `M-9,40 L-9,31 L${x(0)},31 ${points.join(" ")} h9 V40`);
}

export function clear() {
  before = null;
  for (const id in histories) {
    histories[id] = [];
    byId(id).textContent = "–";
    byId(`${id}-history`).removeAttribute("d");
  }
}

export function update(text, { layout, model }) {
  const samples = new Map(text.split("\n").map((line) => line.split(/ (?=\S+$)/)));
  // Only the models of a file have series of their own.
  const label = layout === "listed" ? `{model=${JSON.stringify(model.name)}}` : "";
  const metric = (name) => Number(samples.get(name + label) ?? 0);
  const now = {
    time: performance.now(),
    requests: metric("tgi_request_count"),
    speed: metric("plimsoll_decoded_tokens"),
    reading: metric("tgi_request_input_length_sum"),
  };
  for (const id of ["requests", "speed", "reading"]) {
    show(id, before ? (1000 * Math.max(0, now[id] - before[id])) / (now.time - before.time) : 0);
  }
  before = now;
  show("running", metric("tgi_batch_current_size"));
  show("waiting", metric("tgi_queue_size"));
  const cache = metric("plimsoll_cache_pages_used") / (metric("plimsoll_cache_pages") || 1);
  show("cache", cache, `${Math.ceil(100 * cache)}%`, 1);
  byId("speed-tile").hidden = byId("cache-tile").hidden = !model.max_output_tokens;
  byId("reading-tile").hidden = !model.has_engine;
}
